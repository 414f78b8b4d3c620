"""The parts of a running console, which its pages and its API share."""

from fraudstream.bus.card_key import tokens_on
from fraudstream.bus.kafka import Kafka
from fraudstream.console.accounts import Accounts
from fraudstream.console.card_history import CardReader
from fraudstream.console.card_migration import migrate
from fraudstream.console.database import Database
from fraudstream.console.decisions import DecisionDesk
from fraudstream.console.rule_store import RuleStore
from fraudstream.console.surroundings import Surveyor
from fraudstream.console.throttle import Throttle
from fraudstream.console.uploads import Uploads


class Console:
    def __init__(self, kafka: Kafka, database: Database) -> None:
        self.kafka, self.database, self.settings = kafka, database, kafka.settings
        self.tokens = tokens_on(kafka)
        self.accounts, self.throttle = Accounts(database), Throttle()
        self.cards, self.desk = CardReader(kafka), DecisionDesk(kafka, database)
        self.rules, self.uploads = RuleStore(kafka, database), Uploads(kafka.settings, database, self.tokens)
        self.surveyor = Surveyor(kafka.settings)
        migrate(database, self.uploads.folder, self.tokens)
