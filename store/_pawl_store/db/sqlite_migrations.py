"""The schema on SQLite. A released migration is never edited: add another after it, and its twin for Postgres."""

import secrets

from sqlite_utils import Database, Migrations

from _pawl_core import PawlError

_migrations = Migrations("pawl")


def migrate(db: Database) -> None:
    known = {migration.name for migration in _migrations.pending(Database(memory=True))}
    if unknown := [migration.name for migration in _migrations.applied(db) if migration.name not in known]:
        raise PawlError(f"data_dir: a newer Pawl wrote this store (migration {unknown[0]}); upgrade to open it")
    _migrations.apply(db)


@_migrations()
def m001_first_tables(db: Database) -> None:
    statements = """
        create table settings (name text primary key, value blob not null);

        create table links (hash blob primary key, previous blob, data blob not null);

        create table interactions (
            id text primary key, created real not null, agent text not null, version text not null,
            revision text not null, key text not null, user text, conversation text not null, parent text,
            messages blob, metadata text not null, reply text not null, finish_reason text, status text not null,
            error text, seconds real not null, fingerprint text, idempotency_key text
        );
        create index interactions_by_agent on interactions (agent, id);
        create index interactions_by_fingerprint on interactions (fingerprint);
        create unique index interactions_by_idempotency_key on interactions (idempotency_key)
            where idempotency_key is not null;

        create table steps (
            interaction text not null, number integer not null, base_model text not null, version text not null,
            revision text not null, origin text not null, sampling text not null, constrained integer not null,
            messages blob, tools blob, prompt_token_ids blob, token_ids blob not null, logprobs blob not null,
            logprobs_mode text not null, usage text not null, content text not null, reasoning text not null,
            tool_calls text not null, tool_results text not null, finish_reason text,
            primary key (interaction, number)
        );

        create table feedback (
            serial integer primary key autoincrement, interaction text not null, target text not null,
            part text not null, key text not null, user text, source text not null, created real not null,
            rating text, score real, comment text, correction text not null, run text
        );
        create unique index feedback_by_rater on feedback (interaction, target, part, key, ifnull(user, ''), source);
        create index feedback_by_run on feedback (run);

        create table outcomes (
            interaction text primary key, agent text not null, revision text not null, run text not null,
            reason text, replayable integer not null
        );
        create index outcomes_to_replay on outcomes (agent, revision, interaction) where replayable;

        create table agents (name text primary key, revision text, live text not null, head text not null,
            versions_made integer not null);

        create table revisions (hash text primary key, definition text not null);

        create table versions (
            agent text not null, name text not null, parent text not null, state text not null,
            adapter text not null unique, base_model text not null, revision text not null, recipe text not null,
            evidence text not null, probe text not null, run text not null, created real not null, reason text,
            replaced text, primary key (agent, name)
        );

        create index versions_by_state on versions (state);

        create table trained_on (
            agent text not null, version text not null, interaction text not null,
            primary key (agent, version, interaction)
        ) without rowid;
        create index trained_on_by_interaction on trained_on (interaction);

        create table runs (
            id text primary key, agent text not null, status text not null, trigger text not null,
            created real not null, finished real, version text, reason text, metrics text not null
        );
        create index runs_by_agent on runs (agent, created);
        create index runs_by_status on runs (status, created)
    """
    for statement in statements.split(";"):
        db.execute(statement)
    db.execute("insert into settings values ('id_secret', ?)", [secrets.token_bytes(32)])


@_migrations()
def m002_several_machines(db: Database) -> None:
    statements = """
        alter table steps add column replica text;

        alter table agents add column base_model text;

        alter table runs add column holder text;
        alter table runs add column held_until real not null default 0;

        create table gateways (id text primary key, joined real not null, expires real not null, presence text not null)
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m003_gate_and_erasure(db: Database) -> None:
    statements = """
        alter table interactions add column pinned integer not null default 0;
        alter table interactions add column canary text;
        alter table interactions add column opted_out integer not null default 0;
        alter table interactions add column outage integer not null default 0;
        alter table interactions add column faulty integer not null default 0;
        alter table interactions add column tokens integer not null default 0;
        create index interactions_by_canary on interactions (canary, id) where canary is not null;
        create index interactions_by_conversation on interactions (conversation) where parent is not null;
        create index interactions_by_user on interactions (user) where user is not null;
        create index feedback_by_user on feedback (user) where user is not null;

        create index links_by_previous on links (previous);
        create index interactions_by_messages on interactions (messages);
        create index steps_by_messages on steps (messages);
        create index steps_by_tools on steps (tools);
        create index steps_by_prompt on steps (prompt_token_ids);

        alter table outcomes add column held_out integer not null default 0;
        create index outcomes_held_out on outcomes (agent, revision, interaction) where held_out;

        alter table agents add column pinned integer not null default 0;
        alter table agents add column paused integer not null default 0;
        alter table agents add column rebuilding integer;

        alter table versions add column erase_by real;
        alter table versions add column doomed integer not null default 0;
        create index versions_to_erase on versions (erase_by) where erase_by is not null;

        create table canaries (
            id text not null, agent text primary key, version text not null, share real not null,
            revision text not null, started real not null, challenge integer not null
        );
        create table watches (agent text primary key, revision text not null, since real not null, best text);
        create table decisions (
            id text primary key, created real not null, agent text not null, version text not null,
            action text not null, reason text not null, evidence text not null, announced integer not null
        );
        create index decisions_by_agent on decisions (agent, id);
        create index decisions_to_announce on decisions (id) where not announced;

        create table quarantines (
            id text primary key, created real not null, agent text not null, since real, until real, tool text,
            key text, revision text, version text, reason text
        );
        create table set_aside (
            interaction text not null, quarantine text not null, primary key (interaction, quarantine)
        );

        create table standings (subject text primary key, kind text not null, name text, standing text not null);
        create table agreement (
            agent text not null, subject text not null, key text not null, user text, ratings integer not null,
            weight real not null
        );

        create table erased (interaction text primary key, at real not null, whole integer not null);
        create table forgotten (subject text primary key, at real not null);
        create table expired (subject text not null, interaction text not null, primary key (subject, interaction))
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m004_responses_and_front_ends(db: Database) -> None:
    statements = """
        alter table interactions add column stored integer not null default 1;
        alter table interactions add column background integer not null default 0;
        alter table interactions add column external_id text;
        alter table interactions add column choice_of text;
        alter table interactions add column approved text not null default '[]';
        create index interactions_by_external_id on interactions (external_id) where external_id is not null;
        create index interactions_by_first_choice on interactions (choice_of) where choice_of is not null;
        drop index interactions_by_conversation;
        create index interactions_by_conversation on interactions (conversation) where conversation != id;

        drop index interactions_by_agent;
        drop index interactions_by_canary;
        drop index outcomes_to_replay;
        create index interactions_by_age on interactions (replace(id, 'resp_', 'chatcmpl-'));
        create index interactions_by_agent on interactions (agent, replace(id, 'resp_', 'chatcmpl-'));
        create index interactions_by_canary on interactions (canary, replace(id, 'resp_', 'chatcmpl-'))
            where canary is not null;
        create index outcomes_to_replay on outcomes (agent, revision, replace(interaction, 'resp_', 'chatcmpl-'))
            where replayable;

        alter table steps add column purpose text not null default 'act';
        alter table steps add column covers text;
        create index steps_by_covers on steps (covers) where covers is not null;

        create table responses (interaction text primary key, settings blob, items blob, outputs integer not null);
        create index responses_by_settings on responses (settings);
        create index responses_by_items on responses (items);

        create table images (hash text primary key, data blob not null);
        create table image_uses (link blob not null, image text not null, primary key (link, image));
        create index image_uses_by_image on image_uses (image);

        create table approvals (id text primary key, interaction text not null)
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m005_signals_and_lessons(db: Database) -> None:
    statements = """
        alter table feedback add column signal text;
        alter table feedback add column tone real;
        alter table feedback add column retry text not null default 'null';
        drop index feedback_by_rater;
        create unique index feedback_by_rater
            on feedback (interaction, target, part, key, ifnull(user, ''), source, ifnull(signal, ''));

        create table heard (interaction text primary key) without rowid;

        create table judgements (
            interaction text not null, judge text not null, created real not null, score real,
            primary key (interaction, judge)
        );
        create index judgements_by_judge on judgements (judge, created);
        create table spending (judge text not null, day integer not null, calls integer not null,
            primary key (judge, day));

        alter table steps add column lessons text not null default '[]';
        create table lessons (
            id text primary key, agent text not null, created real not null, changed real not null, request text,
            text text, interaction text, feedback integer, user text, edited integer not null, learned_by text
        );
        create index lessons_by_agent on lessons (agent, changed);
        create index lessons_by_interaction on lessons (interaction);
        create index lessons_to_write on lessons (id) where text is null;
        create table lesson_uses (lesson text not null, interaction text not null, primary key (lesson, interaction))
            without rowid;
        create index lesson_uses_by_interaction on lesson_uses (interaction);

        create table imports (hash text primary key, interaction text not null)
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m006_keys_and_pruning(db: Database) -> None:
    statements = """
        create table api_keys (
            name text primary key, hash text not null unique, role text not null, agents text not null,
            requests_per_minute integer, tokens_per_day integer, created real not null, expires real, revoked real,
            rotated real
        );
        create table key_usage (
            key text not null, unit text not null, period integer not null, amount integer not null,
            primary key (key, unit)
        );
        create table audit (
            id text primary key, created real not null, actor text not null, action text not null,
            fields text not null, outcome text
        );

        alter table versions add column pruned integer not null default 0;
        alter table versions add column asked_for real
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m007_learners(db: Database) -> None:
    db.execute("create table learners (id text primary key, expires real not null, occupation text not null)")


@_migrations()
def m008_feedback_outlives_change(db: Database) -> None:
    statements = """
        alter table agents add column described_by text;
        alter table canaries drop column revision;

        drop index outcomes_to_replay;
        drop index outcomes_held_out;
        alter table outcomes drop column revision;
        alter table outcomes add column circumstances text;
        update outcomes set circumstances = '' where reason is not null and reason not like 'it % held out%';
        create index outcomes_to_replay on outcomes (agent, replace(interaction, 'resp_', 'chatcmpl-'))
            where replayable;
        create index outcomes_held_out on outcomes (agent, interaction) where held_out;
        create index outcomes_skipped on outcomes (agent, circumstances) where circumstances is not null;

        alter table quarantines add column rated_before real;
        alter table quarantines add column by_gate integer not null default 0;
        update quarantines set by_gate = 1 where version is not null and reason not like 'the operator %'
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m009_callers_and_claims(db: Database) -> None:
    statements = """
        alter table interactions add column anchor text;
        alter table interactions add column caller text;
        drop index interactions_by_fingerprint;
        create index interactions_by_fingerprint on interactions (fingerprint, caller);
        create index interactions_by_anchor on interactions (anchor, caller) where anchor is not null;
        create table opt_outs (conversation text primary key);
        create index interactions_that_failed on interactions (agent, replace(id, 'resp_', 'chatcmpl-'))
            where status = 'failed';
        create table claims (
            interaction text primary key, digest text not null, created real not null, gateway text not null, draft text
        )
    """
    for statement in statements.split(";"):
        db.execute(statement)


@_migrations()
def m010_details_and_copies(db: Database) -> None:
    db.execute("alter table feedback add column copied_from text")
    db.execute("alter table lessons add column details text")
    db.execute("alter table lessons add column screened integer not null default 0")
