import marimo

__generated_with = "0.26.1"
app = marimo.App(width="full", app_title="Tilescope: Serve")


@app.cell
def _():
    from tilescope.app.page import frame, opening_link
    from tilescope.app.serve.page import ServePage

    return ServePage, frame, opening_link


@app.cell
def _(ServePage, opening_link):
    page = ServePage(opening_link())
    page.start()
    return (page,)


@app.cell
def _(page, frame):
    frame("Serve", toolbar=page.toolbar, controls=page.controls, top=page.top, view=page.view)
    return


if __name__ == "__main__":
    app.run()
