"""What each colour means, on every page. Hues follow Okabe and Ito's colour-blind safe set."""

COLOURS: dict[str, tuple[str, str]] = {  # on a light page, and on a dark one
    # The page.
    "page": ("#f4f5f8", "#111318"),
    "card": ("#ffffff", "#1a1d24"),
    "line": ("#dfe2e9", "#2f343f"),
    "ink": ("#1b2130", "#e8eaf0"),
    "muted": ("#5d6678", "#9ba3b4"),
    "accent": ("#4348b8", "#a5aaf7"),
    # Verdicts. Each also has a sign or a word.
    "good": ("#17703f", "#6fd49b"),
    "bad": ("#bf3b08", "#ff9466"),
    # What a pipe does.
    "load": ("#0b72b5", "#3f9fe0"),
    "feed": ("#86c9ef", "#a9dcf8"),
    "matrix": ("#e69f00", "#eeb032"),
    "vector": ("#009e73", "#22b98f"),
    "store": ("#cc79a7", "#d98cb8"),
    "link": ("#8a5a2b", "#c79a6b"),
    "overhead": ("#98a0b0", "#737c8e"),
    # Tasks and tiles, and those that are only partly used or not drawn singly.
    "task": ("#6a6fd6", "#7d82e8"),
    "partial": ("#bfc2f2", "#484c8c"),
    # Memory: unused, holding data, holding the chosen sequence's. What a tile reads is "load".
    "empty": ("#eceef3", "#252933"),
    "stored": ("#c6ccd8", "#414857"),
    "own": ("#b5d6ee", "#2c5675"),
    "token": ("#f0e442", "#f0e443"),
    # Errors, where there is no room for their colour scale.
    "error": ("#c2437a", "#d9669a"),
    # Times.
    "measured": ("#1b2131", "#e8eaf1"),
    "simulated": ("#9a4fc4", "#c58fe6"),
}


def colour(name: str) -> str:
    """For a figure. A panel swaps it for its dark twin."""
    return COLOURS[name][0]


def css_variables() -> str:
    return "".join(f"--ts-{name}: light-dark({light}, {dark});" for name, (light, dark) in COLOURS.items())
