"""The roles of users. The command line imports this without the console's dependencies."""

from enum import StrEnum

# The name of whoever runs a command begins with this. No console user's name can.
SHELL = "shell:"


class Role(StrEnum):
    analyst = "analyst"
    admin = "admin"
    service = "service"
