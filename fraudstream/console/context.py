"""The objects that a running console's routes share. A route reaches them as `ctx.console`."""

from fraudstream.console.auth.accounts import Accounts
from fraudstream.console.auth.single_sign_on import SingleSignOn
from fraudstream.console.auth.throttle import SignInThrottle
from fraudstream.console.cases.card_history import CardHistoryReader
from fraudstream.console.cases.context import CaseContextLoader
from fraudstream.console.db.card_migration import migrate
from fraudstream.console.db.database import Database
from fraudstream.console.db.submissions import Submissions
from fraudstream.console.entities.lookup import PaymentLookup
from fraudstream.console.gateway import DecisionGateway
from fraudstream.console.health.checks import HealthChecks
from fraudstream.console.rules.lists import ListStore
from fraudstream.console.rules.publisher import Publisher
from fraudstream.console.rules.store import RuleStore
from fraudstream.console.uploads.scoring import Uploads
from fraudstream.settings import Settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_retrainer.store.data_dir import DataDir


class Console:
    def __init__(self, kafka: Kafka[Settings], database: Database) -> None:
        self.kafka, self.database, self.settings = kafka, database, kafka.settings
        self.tokens = checked_tokens(kafka)
        self.accounts, self.throttle = Accounts(database), SignInThrottle()
        self.card_history, self.gateway = CardHistoryReader(kafka), DecisionGateway(kafka, database)
        self.sso = SingleSignOn(kafka.settings.sso, database) if kafka.settings.sso.issuer else None
        self.rules, self.lists = RuleStore(publisher := Publisher(kafka, database)), ListStore(publisher)
        self.uploads = Uploads(kafka.settings, database, self.tokens)
        self.submissions = Submissions(database)
        self.registry = DataDir(kafka.settings.home).registry
        self.health = HealthChecks(kafka, database, self.registry)
        self.case_context = CaseContextLoader(kafka.settings)
        self.lookup = PaymentLookup(kafka.settings, self.rules.language.entities)
        migrate(database, self.uploads.folder, self.tokens)
