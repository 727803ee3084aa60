"""The database, where gateways and learners meet. `docs/schema.md` describes its tables."""

from _pawl_store.access.audit import AuditLog, unix_user
from _pawl_store.access.keys import BUILT_IN, CACHE_SECONDS, PERIOD_SECONDS, SECRET, Key, Keys, Role, Unit, UsageWindow
from _pawl_store.db.sqlite import MAX_REWRITTEN_BYTES, SQLITE_FILE, Sqlite
from _pawl_store.feedback.frozen_sets import why_frozen
from _pawl_store.feedback.judges import JudgeStanding
from _pawl_store.feedback.quarantines import Quarantine
from _pawl_store.feedback.ratings import Rating
from _pawl_store.feedback.training_queue import HELD_OUT, Replayable, why_opted_out
from _pawl_store.feedback.trust import Agreement, Standing, Trust
from _pawl_store.log.conversation_search import ConversationQuery
from _pawl_store.log.conversations import ConversationOwner, Conversations, HistoryKey, Match
from _pawl_store.log.images import IMAGE_PREFIX
from _pawl_store.log.interactions import InteractionLog, InteractionSummary, owner_of
from _pawl_store.log.outlines import Outline, ServedBy
from _pawl_store.log.rows import LogEntry, compact
from _pawl_store.log.sampling import TimeSpan
from _pawl_store.log.search import LogQuery, Unrated
from _pawl_store.log.trends import Period
from _pawl_store.log.usage import RequestUsage, Served
from _pawl_store.move import copy_tables, is_empty, move_to_postgres, why_move_first
from _pawl_store.own_work import WrittenTask
from _pawl_store.presence import GatewayPresence, LearnerPresence, Learners
from _pawl_store.privacy.ledger import LedgerEntry
from _pawl_store.privacy.subjects import EVERYWHERE, Tenant
from _pawl_store.store import Store, open_database
from _pawl_store.versions import lifecycle
from _pawl_store.versions.canary_traffic import Baseline, TrafficRow
from _pawl_store.versions.decisions import DecisionLog
from _pawl_store.versions.gate_report import Check, CheckResult, GateReport, GateVerdict, gate_report
from _pawl_store.versions.playbooks import prompt_queue
from _pawl_store.versions.registry import AgentState, Registry
from _pawl_store.versions.runs import Lease, LeaseLostError
from _pawl_store.versions.shadow import Pair
