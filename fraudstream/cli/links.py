"""The links command."""

import typer

app = typer.Typer()
