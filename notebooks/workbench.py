import marimo

__generated_with = "0.26.1"
app = marimo.App(width="full", app_title="Tilescope")


@app.cell
def _():
    from tilescope.app.page import frame, opening_link
    from tilescope.app.workbench.bench import Workbench

    return Workbench, frame, opening_link


@app.cell
def _(Workbench, opening_link):
    bench = Workbench(opening_link())
    bench.start()
    return (bench,)


@app.cell
def _(bench, frame):
    frame("Workbench", toolbar=bench.toolbar, controls=bench.controls, top=bench.top, view=bench.view)
    return


if __name__ == "__main__":
    app.run()
