"""The tables of both databases: format 1, and the migrations after it. `docs/schema.md` describes them.

A new store is made as format 1 and then migrated, like a released one. To change the schema, add an entry to
`_MIGRATIONS` and never edit a released one. A name in braces is replaced from `_FRAGMENTS`.
"""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from _pawl_core import PawlError
from _pawl_store.db.base import by_age

_FORMAT_1 = """
    create table settings (name text primary key, value {bytes} not null);

    create table interactions (
        id {id} primary key, created {float} not null, agent text not null, version text not null,
        revision text not null, key text not null, "user" text, conversation text not null, parent text,
        messages {bytes}, metadata text not null, reply text not null, finish_reason text, status text not null,
        error text, seconds {float} not null, fingerprint text, idempotency_key text, pinned {flag}, canary text,
        opted_out {flag}, outage {flag}, faulty {flag}, tokens integer not null default 0,
        stored {bool} not null default {true}, background {flag}, external_id text, choice_of {id},
        approved text not null default '[]'
    );
    create index interactions_by_age on interactions ({id_by_age});
    create index interactions_by_agent on interactions (agent, {id_by_age});
    create index interactions_by_canary on interactions (canary, {id_by_age}) where canary is not null;
    create index interactions_by_conversation on interactions (conversation) where conversation != id;
    create index interactions_by_external_id on interactions (external_id) where external_id is not null;
    create index interactions_by_fingerprint on interactions (fingerprint);
    create index interactions_by_first_choice on interactions (choice_of) where choice_of is not null;
    create index interactions_by_messages on interactions (messages);
    create index interactions_by_user on interactions {user_index};
    create unique index interactions_by_idempotency_key on interactions (idempotency_key)
        where idempotency_key is not null;

    create table steps (
        interaction {id} not null, number integer not null, base_model text not null, version text not null,
        revision text not null, origin text not null, sampling text not null, constrained {bool} not null,
        messages {bytes}, tools {bytes}, prompt_token_ids {bytes}, token_ids {bytes} not null,
        logprobs {bytes} not null, logprobs_mode text not null, usage text not null, content text not null,
        reasoning text not null, tool_calls text not null, tool_results text not null, finish_reason text,
        replica text, purpose text not null default 'act', covers text, lessons text not null default '[]',
        primary key (interaction, number)
    );
    create index steps_by_covers on steps (covers) where covers is not null;
    create index steps_by_messages on steps (messages);
    create index steps_by_prompt on steps (prompt_token_ids);
    create index steps_by_tools on steps (tools);

    create table responses (interaction {id} primary key, settings {bytes}, items {bytes}, outputs integer not null);
    create index responses_by_items on responses (items);
    create index responses_by_settings on responses (settings);

    create table links (hash {bytes} primary key, previous {bytes}, data {bytes} not null);
    create index links_by_previous on links (previous);
    create table images (hash text primary key, data {bytes} not null);
    create table image_uses (link {bytes} not null, image text not null, primary key (link, image));
    create index image_uses_by_image on image_uses (image);

    create table approvals (id text primary key, interaction {id} not null);
    create table imports (hash text primary key, interaction {id} not null);

    create table feedback (
        serial {serial_key}, interaction {id} not null, target text not null, part text not null, key text not null,
        "user" text, source text not null, created {float} not null, rating text, score {float}, comment text,
        correction text not null, run text, signal text, tone {float}, retry text not null default 'null'
    );
    create unique index feedback_by_rater on feedback (interaction, target, part, key, {user_source_signal});
    create index feedback_by_run on feedback (run);
    create index feedback_by_user on feedback {user_index};

    create table outcomes (
        interaction {id} primary key, agent text not null, revision text not null, run text not null, reason text,
        replayable {bool} not null, held_out {flag}
    );
    create index outcomes_held_out on outcomes (agent, revision, interaction) where held_out;
    create index outcomes_to_replay on outcomes (agent, revision, {interaction_by_age}) where replayable;

    create table heard (interaction {id} primary key) {without_rowid};
    create table judgements (
        interaction {id} not null, judge text not null, created {float} not null, score {float},
        primary key (interaction, judge)
    );
    create index judgements_by_judge on judgements (judge, created);
    create table spending (judge text not null, day integer not null, calls integer not null, primary key (judge, day));

    create table lessons (
        id text primary key, agent text not null, created {float} not null, changed {float} not null, request text,
        text text, interaction {id}, feedback {bigint}, "user" text, edited {bool} not null, learned_by text
    );
    create index lessons_by_agent on lessons (agent, changed);
    create index lessons_by_interaction on lessons (interaction);
    create index lessons_to_write on lessons (id) where text is null;
    create table lesson_uses (
        lesson text not null, interaction {id} not null, primary key (lesson, interaction)
    ) {without_rowid};
    create index lesson_uses_by_interaction on lesson_uses (interaction);

    create table quarantines (
        id text primary key, created {float} not null, agent text not null, since {float}, until {float}, tool text,
        key text, revision text, version text, reason text
    );
    create table set_aside (interaction {id} not null, quarantine text not null, primary key (interaction, quarantine));
    create table standings (subject text primary key, kind text not null, name text, standing text not null);
    create table agreement (
        agent text not null, subject text not null, key text not null, "user" text, ratings integer not null,
        weight {float} not null
    );

    create table agents (
        name text primary key, revision text, live text not null, head text not null, versions_made integer not null,
        base_model text, pinned {flag}, paused {flag}, rebuilding {bigint}
    );
    create table revisions (hash text primary key, definition text not null);

    create table versions (
        agent text not null, name text not null, parent text not null, state text not null,
        adapter text not null unique, base_model text not null, revision text not null, recipe text not null,
        evidence text not null, probe text not null, run text not null, created {float} not null, reason text,
        replaced text, erase_by {float}, doomed {flag}, pruned {flag}, asked_for {float}, primary key (agent, name)
    );
    create index versions_by_state on versions (state);
    create index versions_to_erase on versions (erase_by) where erase_by is not null;
    create table trained_on (
        agent text not null, version text not null, interaction {id} not null,
        primary key (agent, version, interaction)
    ) {without_rowid};
    create index trained_on_by_interaction on trained_on (interaction);

    create table runs (
        id text primary key, agent text not null, status text not null, trigger text not null,
        created {float} not null, finished {float}, version text, reason text, metrics text not null, holder text,
        held_until {float} not null default 0
    );
    create index runs_by_agent on runs (agent, created);
    create index runs_by_status on runs (status, created);

    create table canaries (
        id text not null, agent text primary key, version text not null, share {float} not null,
        revision text not null, started {float} not null, challenge {bool} not null
    );
    create table watches (agent text primary key, revision text not null, since {float} not null, best text);
    create table decisions (
        id {id} primary key, created {float} not null, agent text not null, version text not null,
        action text not null, reason text not null, evidence text not null, announced {bool} not null
    );
    create index decisions_by_agent on decisions (agent, id);
    create index decisions_to_announce on decisions (id) where not announced;

    create table erased (interaction {id} primary key, at {float} not null, whole {bool} not null);
    create table forgotten (subject text primary key, at {float} not null);
    create table expired (subject text not null, interaction {id} not null, primary key (subject, interaction));

    create table api_keys (
        name text primary key, hash text not null unique, role text not null, agents text not null,
        requests_per_minute {bigint}, tokens_per_day {bigint}, created {float} not null, expires {float},
        revoked {float}, rotated {float}
    );
    create table key_usage (
        key text not null, unit text not null, period {bigint} not null, amount {bigint} not null,
        primary key (key, unit)
    );
    create table audit (
        id {id} primary key, created {float} not null, actor text not null, action text not null,
        fields text not null, outcome text
    );

    create table gateways (
        id text primary key, joined {float} not null, expires {float} not null, presence text not null
    );
    create table learners (id text primary key, expires {float} not null, occupation text not null)
"""

# Stores record these names. Format 1 goes by the name of the last migration that its release ran.
_MIGRATIONS = {
    "learners": _FORMAT_1,
    "feedback_outlives_change": """
        alter table agents add column described_by text;
        alter table canaries drop column revision;

        drop index outcomes_to_replay;
        drop index outcomes_held_out;
        alter table outcomes drop column revision;
        alter table outcomes add column circumstances text;
        update outcomes set circumstances = '' where replace(reason, ' held out', '') = reason;
        create index outcomes_to_replay on outcomes (agent, {interaction_by_age}) where replayable;
        create index outcomes_held_out on outcomes (agent, interaction) where held_out;
        create index outcomes_skipped on outcomes (agent, circumstances) where circumstances is not null;

        alter table quarantines add column rated_before {float};
        alter table quarantines add column by_gate {flag};
        update quarantines set by_gate = true where version is not null and substr(reason, 1, 13) != 'the operator '
    """,
    "callers_and_claims": """
        alter table interactions add column anchor text;
        alter table interactions add column caller text;
        drop index interactions_by_fingerprint;
        create index interactions_by_fingerprint on interactions (fingerprint, caller);
        create index interactions_by_anchor on interactions (anchor, caller) where anchor is not null;
        create index interactions_that_failed on interactions (agent, {id_by_age}) where status = 'failed';
        create table opt_outs (conversation text primary key);
        create table claims (
            interaction text primary key, digest text not null, created {float} not null, gateway text not null,
            draft text
        )
    """,
    "details_and_copies": """
        alter table feedback add column copied_from text;
        alter table lessons add column details text;
        alter table lessons add column screened {flag}
    """,
    "model_formats": "create table model_formats (model text primary key, format text, problem text)",
    "thoughts": "alter table feedback add column thoughts text not null default 'null'",
    "hosted_models": """
        alter table steps add column hosted text;
        create table hosted_agents (name text primary key, model text, created {float} not null)
    """,
    "frozen_sets": """
        create table frozen (
            interaction {id} primary key, agent text not null, name text not null, conversation text not null,
            created {float} not null
        );
        create index frozen_by_conversation on frozen (conversation)
    """,
    "teacher_replies": """
        create table teacher_replies (
            interaction {id} primary key, agent text not null, run text, reason text, held_out {flag},
            circumstances text, thoughts text not null default 'null'
        );
        create index teacher_replies_by_agent on teacher_replies (agent, circumstances)
    """,
    "preferences": "create index feedback_by_rejected on feedback (part) where target = 'pair'",
    "shadow": """
        create table shadow_pairs (
            agent text not null, interaction {id} not null, step integer not null, version text not null,
            kind text not null, confidence {float} not null, agrees {bool} not null, served_calls {bool} not null,
            verdict {float}, weight {float} not null, primary key (interaction, step)
        );
        create index shadow_pairs_by_age on shadow_pairs (agent, {interaction_by_age});
        create index shadow_pairs_by_version on shadow_pairs (agent, version);
        alter table canaries add column thresholds text;
        alter table canaries add column follows text not null default '[]'
    """,
    "old_engines": "alter table agents add column keeps_old_model {flag}",
    "playbooks": """
        create table playbooks (
            agent text not null, name text not null, parent text not null, state text not null,
            created {float} not null, scopes text not null, evidence text not null, reason text, replaced text,
            canary text, share {float} not null, started {float} not null, primary key (agent, name)
        );
        create table lesson_sources (
            lesson text not null, feedback {bigint} not null, interaction {id} not null, primary key (lesson, feedback)
        );
        create index lesson_sources_by_interaction on lesson_sources (interaction);
        alter table interactions add column playbook text;
        alter table interactions add column playbook_canary text;
        create index interactions_by_playbook_canary on interactions (playbook_canary, {id_by_age})
            where playbook_canary is not null
    """,
    "own_work": """
        create table marked_requests (interaction {id} primary key, agent text not null, created {float} not null);
        create table written_tasks (
            id text primary key, agent text not null, created {float} not null, writer text not null,
            split text not null, request text not null, tool text not null, arguments text not null,
            free_tools text not null, interaction {id}, implied text not null, attempts integer not null,
            passes integer not null
        );
        create index written_tasks_by_interaction on written_tasks (interaction)
    """,
    "message_hashes": """
        create table message_hashes (hash text not null, interaction {id} not null, primary key (hash, interaction));
        create index message_hashes_by_interaction on message_hashes (interaction)
    """,
    "operators_canaries": "alter table canaries add column by_operator {flag}",
    "incomplete_requests": "alter table written_tasks add column incomplete {flag}",
    "claims_by_digest": "create index claims_by_digest on claims (digest)",
}

# For each name in braces: its SQL on SQLite, and on Postgres.
_FRAGMENTS = {
    # Ids sort by time only in the C collation.
    "id": ("text", 'text collate "C"'),
    "bytes": ("blob", "bytea"),
    "float": ("real", "float8"),
    "bigint": ("integer", "bigint"),
    "bool": ("integer", "boolean"),
    "true": ("1", "true"),
    "flag": ("integer not null default 0", "boolean not null default false"),
    "serial_key": ("integer primary key autoincrement", "bigint generated by default as identity primary key"),
    "without_rowid": ("without rowid", ""),
    "id_by_age": (by_age("id"),) * 2,
    "interaction_by_age": (by_age("interaction"),) * 2,
    # A Postgres index entry has a size limit and a user's name has none, so these two index its hash.
    "user_index": ("(user) where user is not null", 'using hash ("user")'),
    "user_source_signal": (
        "ifnull(user, ''), source, ifnull(signal, '')",
        """md5(coalesce("user", '')), source, coalesce(signal, '')""",
    ),
}


@dataclass(frozen=True)
class Schema:
    """The migrations of one kind of database, in order, by the names under which it records them."""

    migrations: dict[str, str]

    @property
    def format_1(self) -> str:
        return next(iter(self.migrations))

    def pending(self, applied: Collection[str]) -> list[str]:
        """Returns the migrations that a store still needs. Refuses a store that is too old or too new."""
        if unknown := [name for name in applied if name > self.format_1 and name not in self.migrations]:
            raise PawlError(f"a newer Pawl wrote this store (migration {min(unknown)}); upgrade to open it")
        if applied and self.format_1 not in applied:
            raise PawlError(
                f"this store is from before Pawl's first release (migration {max(applied)}); "
                "open it once with that release to bring it to format 1, or start a new one"
            )
        return [name for name in self.migrations if name not in applied]

    def apply(self, name: str, execute: Callable[[str, list[bytes]], object]) -> None:
        """Runs one migration. The caller records it, in the same transaction."""
        for statement in self.migrations[name].split(";"):
            execute(statement, [])
        if name == self.format_1:
            execute("insert into settings values ('id_secret', ?)", [secrets.token_bytes(32)])


def _schema(column: int, prefix: str, format_1_number: int) -> Schema:
    fragments = {name: each[column] for name, each in _FRAGMENTS.items()}
    numbered = enumerate(_MIGRATIONS.items(), format_1_number)
    return Schema({f"{prefix}{number:03}_{name}": sql.format_map(fragments) for number, (name, sql) in numbered})


SQLITE, POSTGRES = _schema(0, "m", 7), _schema(1, "p", 6)
