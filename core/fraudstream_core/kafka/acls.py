"""The least-privilege Kafka ACLs that an installation's user needs."""

import shlex
from typing import Literal, NamedTuple

from fraudstream_core.kafka.topics import topic_plans
from fraudstream_core.settings import CoreSettings

GRANT = "`fraudstream acls` lists what to allow"


class Grant(NamedTuple):
    """One ACL: an operation on a resource, named as in Kafka's admin API."""

    resource: Literal["TOPIC", "GROUP", "TRANSACTIONAL_ID"]
    name: str
    operation: Literal["READ", "WRITE", "CREATE", "DESCRIBE_CONFIGS"]
    # What needs it, if the aggregator, the scorer and the retrainer do not.
    only_for: str | None = None

    @property
    def pattern(self) -> str:
        return "LITERAL" if self.resource == "TOPIC" else "PREFIXED"


def grants(settings: CoreSettings) -> list[Grant]:
    plans, prefix = topic_plans(settings), f"{settings.bus.namespace}."
    only_for = {
        ("transactions", "WRITE"): None if settings.rekey_from else "the HTTP API, replay and dead-letters resend",
        ("labels", "WRITE"): "analysts' verdicts, replay and dead-letters resend",
        ("decisions", "READ"): "the console",
        ("alerts", "READ"): "the console",
        ("drift", "READ"): "the console and status",
        ("dead_letters", "READ"): "the console, status and dead-letters",
    }
    needed = [Grant("GROUP", prefix, "READ"), Grant("TRANSACTIONAL_ID", prefix, "WRITE")]
    for purpose, plan in plans.items():
        needed.append(Grant("TOPIC", plan.name, "READ", only_for.get((purpose, "READ"))))
        if purpose != "rekey_from":
            needed.append(Grant("TOPIC", plan.name, "WRITE", only_for.get((purpose, "WRITE"))))
        if plan.ours:
            needed.append(Grant("TOPIC", plan.name, "CREATE", "creating our topics"))
        # Producers read the size limit of each topic that they write.
        needed.append(Grant("TOPIC", plan.name, "DESCRIBE_CONFIGS", "doctor" if purpose == "rekey_from" else None))
    return needed


def acl_script(needed: list[Grant], principal: str) -> str:
    """A shell script, whose own arguments tell `kafka-acls.sh` how to reach the cluster."""
    kinds: dict[tuple[str | None, str, str, str], list[str]] = {}
    for grant in sorted(needed, key=lambda grant: grant.only_for or ""):
        resource = [f"--{grant.resource.lower().replace('_', '-')}", grant.name]
        kinds.setdefault((grant.only_for, grant.resource, grant.operation, grant.pattern), []).extend(resource)
    lines = ["#!/bin/sh -e"]
    for (only_for, _, operation, pattern), resources in kinds.items():
        if (heading := f"# Only for {only_for}" if only_for else "# For the detector") not in lines:
            lines += ["", heading]
        allow = ["--add", "--allow-principal", principal, "--operation", operation.title().replace("_", "")]
        prefixed = ["--resource-pattern-type", "prefixed"] if pattern == "PREFIXED" else []
        lines.append(f'kafka-acls.sh "$@" {shlex.join([*allow, *prefixed, *resources])}')
    return "\n".join(lines)
