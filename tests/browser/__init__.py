"""A package, so that the browser closes after its tests: while open it holds the event loop."""
