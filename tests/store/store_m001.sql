BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'pawl','m001_first_tables','2026-12-25 18:09:09.557857+00:00');
CREATE TABLE agents (name text primary key, revision text, live text not null, head text not null,
            versions_made integer not null);
INSERT INTO "agents" VALUES('a','r','v1','v1',1);
CREATE TABLE feedback (
            serial integer primary key autoincrement, interaction text not null, target text not null,
            part text not null, key text not null, user text, source text not null, created real not null,
            rating text, score real, comment text, correction text not null, run text
        );
INSERT INTO "feedback" VALUES(1,'i','interaction','','anonymous',NULL,'user',2.5,'up',NULL,NULL,'null','run_f85767a89bf0da31a947b5c2');
CREATE TABLE interactions (
            id text primary key, created real not null, agent text not null, version text not null,
            revision text not null, key text not null, user text, conversation text not null, parent text,
            messages blob, metadata text not null, reply text not null, finish_reason text, status text not null,
            error text, seconds real not null, fingerprint text, idempotency_key text
        );
INSERT INTO "interactions" VALUES('i',1.5,'a','base','r','anonymous',NULL,'i',NULL,NULL,'{}','{}',NULL,'completed',NULL,0.0,NULL,NULL);
CREATE TABLE links (hash blob primary key, previous blob, data blob not null);
INSERT INTO "links" VALUES(X'2665E2DEDFEF085EA73E79CDEE565AFA',NULL,X'7B22726F6C65223A2275736572222C22636F6E74656E74223A2248656C6C6F227D');
INSERT INTO "links" VALUES(X'EF55433F8FB4F9762D0AEA0F1E876204',X'E838A5AE2D08D8A7627176A9C7E7974C',X'400000004100000042000000430000004400000045000000');
INSERT INTO "links" VALUES(X'E838A5AE2D08D8A7627176A9C7E7974C',NULL,X'000000000100000002000000030000000400000005000000060000000700000008000000090000000A0000000B0000000C0000000D0000000E0000000F000000100000001100000012000000130000001400000015000000160000001700000018000000190000001A0000001B0000001C0000001D0000001E0000001F000000200000002100000022000000230000002400000025000000260000002700000028000000290000002A0000002B0000002C0000002D0000002E0000002F000000300000003100000032000000330000003400000035000000360000003700000038000000390000003A0000003B0000003C0000003D0000003E0000003F000000');
CREATE TABLE outcomes (
            interaction text primary key, agent text not null, revision text not null, run text not null,
            reason text, replayable integer not null
        );
INSERT INTO "outcomes" VALUES('i','a','r','run_f85767a89bf0da31a947b5c2',NULL,1);
CREATE TABLE revisions (hash text primary key, definition text not null);
INSERT INTO "revisions" VALUES('r','{}');
CREATE TABLE runs (
            id text primary key, agent text not null, status text not null, trigger text not null,
            created real not null, finished real, version text, reason text, metrics text not null
        );
INSERT INTO "runs" VALUES('run_f85767a89bf0da31a947b5c2','a','done','request',1.79822214957842588427e+09,1.79822214959785723689e+09,'v1',NULL,'{}');
INSERT INTO "runs" VALUES('run_f6a96e5bb8b2cb0990092c3c','a','running','schedule',1.79822214960608553879e+09,NULL,NULL,NULL,'{}');
CREATE TABLE settings (name text primary key, value blob not null);
INSERT INTO "settings" VALUES('id_secret',X'00');
CREATE TABLE steps (
            interaction text not null, number integer not null, base_model text not null, version text not null,
            revision text not null, origin text not null, sampling text not null, constrained integer not null,
            messages blob, tools blob, prompt_token_ids blob, token_ids blob not null, logprobs blob not null,
            logprobs_mode text not null, usage text not null, content text not null, reasoning text not null,
            tool_calls text not null, tool_results text not null, finish_reason text,
            primary key (interaction, number)
        );
INSERT INTO "steps" VALUES('i',0,'m','base','r','sampled','{"temperature":1.0}',0,X'2665E2DEDFEF085EA73E79CDEE565AFA',NULL,X'EF55433F8FB4F9762D0AEA0F1E876204',X'0700000008000000',X'000000BF000080BE','raw','{}','Hi	there\','','[]','[]','stop');
CREATE TABLE trained_on (
            agent text not null, version text not null, interaction text not null,
            primary key (agent, version, interaction)
        ) without rowid;
INSERT INTO "trained_on" VALUES('a','v1','i');
CREATE TABLE versions (
            agent text not null, name text not null, parent text not null, state text not null,
            adapter text not null unique, base_model text not null, revision text not null, recipe text not null,
            evidence text not null, probe text not null, run text not null, created real not null, reason text,
            replaced text, primary key (agent, name)
        );
INSERT INTO "versions" VALUES('a','v1','base','live','a-v1','m','r','thumbs','{}','{"messages":[],"prompt_token_ids":[1],"logprobs":[-0.5],"base_logprobs":[-1.0]}','run_f85767a89bf0da31a947b5c2',3.5,NULL,'base');
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX interactions_by_agent on interactions (agent, id);
CREATE INDEX interactions_by_fingerprint on interactions (fingerprint);
CREATE UNIQUE INDEX interactions_by_idempotency_key on interactions (idempotency_key)
            where idempotency_key is not null;
CREATE UNIQUE INDEX feedback_by_rater on feedback (interaction, target, part, key, ifnull(user, ''), source);
CREATE INDEX feedback_by_run on feedback (run);
CREATE INDEX outcomes_to_replay on outcomes (agent, revision, interaction) where replayable;
CREATE INDEX versions_by_state on versions (state);
CREATE INDEX trained_on_by_interaction on trained_on (interaction);
CREATE INDEX runs_by_agent on runs (agent, created);
CREATE INDEX runs_by_status on runs (status, created)
    ;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('feedback',1);
COMMIT;
