import marimo

__generated_with = "0.26.1"
app = marimo.App(width="full", app_title="Tilescope: Tune")


@app.cell
def _():
    from tilescope.app.page import frame, opening_link
    from tilescope.app.tune.page import TunePage

    return TunePage, frame, opening_link


@app.cell
def _(TunePage, opening_link):
    page = TunePage(opening_link())
    page.start()
    return (page,)


@app.cell
def _(page, frame):
    frame("Tune", toolbar=page.toolbar, controls=page.controls, top=page.top, view=page.view)
    return


if __name__ == "__main__":
    app.run()
