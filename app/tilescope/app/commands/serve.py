"""`tilescope` with no command: serves the app."""

import threading
import webbrowser
from typing import Annotated

from cyclopts import Parameter


def serve(*, port: int | None = None, no_browser: Annotated[bool, Parameter(negative=())] = False) -> None:
    """See and tune how LLM kernels are tiled. With no command, serves the app on this computer.

    Parameters
    ----------
    port
        The port; the first free one from 8750 on if not given.
    no_browser
        Do not open a browser.
    """
    # Imported here, so that `tilescope --help` answers at once.
    from tilescope.app import server
    from tilescope.app.workbench.bench import warm_up

    with server.listen(port) as listener:
        print("Starting. The first time, this measures the CPU for a few seconds.", flush=True)
        warm_up()
        app, address = server.build_app(), f"http://{server.HOST}:{listener.getsockname()[1]}/"
        print(f"Tilescope is at {address} (Ctrl-C stops it)", flush=True)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        server.run_server(app, listener)
