"""Fetches Kafka's jars ahead of their first use."""

import logging
import sys

from fraudstream.sandbox.servers import NoServers, kafka_jars

logging.basicConfig(level=logging.INFO, format="%(message)s")
try:
    kafka_jars()
except NoServers as error:
    sys.exit(str(error))
