"""Who a user is to the console."""

from enum import StrEnum


class Role(StrEnum):
    analyst = "analyst"
    admin = "admin"
    service = "service"
