"""The command line: options in, calls to the library, text out.

`app` declares the commands and imports nothing heavy. Each command's work is in the module of its
name, which is imported only when the command runs.
"""

from nearkin.cli.app import main

__all__ = ["main"]
