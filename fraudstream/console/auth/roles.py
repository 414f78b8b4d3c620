"""The roles of users. The command line imports this without the console's dependencies."""

from enum import StrEnum


class Role(StrEnum):
    analyst = "analyst"
    admin = "admin"
    service = "service"
