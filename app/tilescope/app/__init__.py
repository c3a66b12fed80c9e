"""The command line and the web app. The library never imports this package."""
