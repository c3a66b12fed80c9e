import marimo

__generated_with = "0.26.1"
app = marimo.App(width="full", app_title="Tilescope: Learn")


@app.cell
def _():
    from tilescope.app.learn.school import School
    from tilescope.app.page import frame, opening_link

    return School, frame, opening_link


@app.cell
def _(School, opening_link):
    school = School(opening_link())
    school.start()
    return (school,)


@app.cell
def _(frame, school):
    frame("Learn", toolbar=school.toolbar, controls=school.controls, top=school.top, view=school.view)
    return


if __name__ == "__main__":
    app.run()
