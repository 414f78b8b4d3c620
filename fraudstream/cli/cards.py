"""Commands about card numbers."""

import typer

app = typer.Typer()
