"""`tilescope` with no command: serves the app."""

import threading
import webbrowser
from typing import Annotated

from cyclopts import Parameter


def serve(
    *,
    port: int | None = None,
    no_browser: Annotated[bool, Parameter(negative=())] = False,
    host: str = "127.0.0.1",
    token: Annotated[str | None, Parameter(env_var="TILESCOPE_TOKEN")] = None,
    public_url: str | None = None,
) -> None:
    """See and tune how LLM kernels are tiled. With no command, serves the app.

    Parameters
    ----------
    port
        The port; the first free one from 8750 on if not given.
    no_browser
        Do not open a browser.
    host
        The address to listen on. 0.0.0.0 serves your network, and visitors then need a token.
    token
        The token that visitors need; a random one, printed as a link, if one is needed and not given.
    public_url
        The address that visitors open, behind a proxy or under a name that this computer does not know.
    """
    # Imported here, so that `tilescope --help` answers at once.
    from tilescope.app.access import Access, addresses, listen

    with listen(port, host) as listener:
        bound, port = listener.getsockname()[:2]
        access = Access.choose(host, bound, token, public_url)
        work = "This prepares the course" if access.token else "The first time, this measures the CPU"
        print(f"Starting. {work} for a few seconds.", flush=True)

        from tilescope.app import server
        from tilescope.app.workbench.bench import warm_up

        if access.token:
            server.prepare_for_class()
        warm_up()
        app = server.build_app(access)

        own, *others = addresses(host, bound, port)
        query = f"?token={access.token}" if access.token else ""
        shown = query if token is None else ""  # a lasting token stays out of whatever keeps this output
        lines = [f"Tilescope is at {own}{shown} (Ctrl-C stops it)"]
        others = [f"{access.public_url}/"] if access.public_url else others
        lines += [f"Others can open {address}{shown}" for address in others]
        if token is not None:
            lines.append("It asks for the token that you gave. For a ready link, add ?token= and the token.")
        print(*lines, sep="\n", flush=True)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[own + query], daemon=True).start()
        server.run_server(app, listener)
