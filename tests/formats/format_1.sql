-- A store in format 1, as Pawl wrote it. It is never edited: a new format gets a file of its own.
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'pawl','m001_first_tables','2026-12-27 10:58:43.582427+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'pawl','m002_several_machines','2026-12-27 10:58:43.584498+00:00');
INSERT INTO "_sqlite_migrations" VALUES(3,'pawl','m003_gate_and_erasure','2026-12-27 10:58:43.593301+00:00');
INSERT INTO "_sqlite_migrations" VALUES(4,'pawl','m004_responses_and_front_ends','2026-12-27 10:58:43.598553+00:00');
INSERT INTO "_sqlite_migrations" VALUES(5,'pawl','m005_signals_and_lessons','2026-12-27 10:58:43.601157+00:00');
INSERT INTO "_sqlite_migrations" VALUES(6,'pawl','m006_keys_and_pruning','2026-12-27 10:58:43.607521+00:00');
INSERT INTO "_sqlite_migrations" VALUES(7,'pawl','m007_learners','2026-12-27 10:58:43.610691+00:00');
CREATE TABLE agents (name text primary key, revision text, live text not null, head text not null,
            versions_made integer not null, base_model text, pinned integer not null default 0, paused integer not null default 0, rebuilding integer);
INSERT INTO "agents" VALUES('support','882f1c2dcdee','v1','v1',1,'model',0,0,NULL);
CREATE TABLE agreement (
            agent text not null, subject text not null, key text not null, user text, ratings integer not null,
            weight real not null
        );
INSERT INTO "agreement" VALUES('support','a64549b1b154c21e8cff544c6a9709e4','anonymous','u-2',1,1.0);
INSERT INTO "agreement" VALUES('support','32b9ae525409b642f85aafbca18985c2','anonymous','u-1',1,1.0);
CREATE TABLE api_keys (
            name text primary key, hash text not null unique, role text not null, agents text not null,
            requests_per_minute integer, tokens_per_day integer, created real not null, expires real, revoked real,
            rotated real
        );
INSERT INTO "api_keys" VALUES('ops','970386baf86c35924151a317696df873ab80e26faf57611b8c480b3dd5e237fa','admin','[]',NULL,NULL,1.79836912590358281131e+09,NULL,NULL,NULL);
CREATE TABLE approvals (id text primary key, interaction text not null);
CREATE TABLE audit (
            id text primary key, created real not null, actor text not null, action text not null,
            fields text not null, outcome text
        );
INSERT INTO "audit" VALUES('06639b70cec725fe00ae1d',1.79836912394425344459e+09,'anonymous','POST /admin/raters','{"user":"#a64549b1b154c21e8cff544c6a9709e4","standing":"trusted"}','done');
INSERT INTO "audit" VALUES('06639b70ebc3ce9e05a970',1.79836912584435105327e+09,'anonymous','POST /admin/agents/support/promote','{}','done');
INSERT INTO "audit" VALUES('06639b70eca818104c9d62',1.79836912590241169932e+09,'anonymous','POST /admin/keys','{"name":"ops","role":"admin"}','done');
CREATE TABLE canaries (
            id text not null, agent text primary key, version text not null, share real not null,
            revision text not null, started real not null, challenge integer not null
        );
CREATE TABLE decisions (
            id text primary key, created real not null, agent text not null, version text not null,
            action text not null, reason text not null, evidence text not null, announced integer not null
        );
INSERT INTO "decisions" VALUES('dec_18f51731196ad38316d5',1.79836912585167121893e+09,'support','v1','promoted','the operator promoted v1','{"replaced":"base"}',0);
CREATE TABLE erased (interaction text primary key, at real not null, whole integer not null);
CREATE TABLE expired (subject text not null, interaction text not null, primary key (subject, interaction));
CREATE TABLE feedback (
            serial integer primary key autoincrement, interaction text not null, target text not null,
            part text not null, key text not null, user text, source text not null, created real not null,
            rating text, score real, comment text, correction text not null, run text
        , signal text, tone real, retry text not null default 'null');
INSERT INTO "feedback" VALUES(1,'chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1','interaction','','anonymous','u-1','user',1.79836912493229436876e+09,'up',NULL,NULL,'null','run_83dc168aba333cdedf2728b5',NULL,NULL,'null');
INSERT INTO "feedback" VALUES(2,'resp_06639b70e04527edf094248596e9b0fca161f992','interaction','','anonymous','u-2','user',1.79836912510689735412e+09,'down',NULL,NULL,'"Hello!"','run_83dc168aba333cdedf2728b5',NULL,NULL,'null');
INSERT INTO "feedback" VALUES(3,'chatcmpl-06639b70ec27a4edf0949b2465fab781f40eeae5','interaction','','anonymous',NULL,'user',1.79836912588644218442e+09,NULL,0.75,NULL,'null',NULL,NULL,NULL,'null');
CREATE TABLE forgotten (subject text primary key, at real not null);
CREATE TABLE gateways (id text primary key, joined real not null, expires real not null, presence text not null);
CREATE TABLE heard (interaction text primary key) without rowid;
CREATE TABLE image_uses (link blob not null, image text not null, primary key (link, image));
CREATE TABLE images (hash text primary key, data blob not null);
CREATE TABLE imports (hash text primary key, interaction text not null);
CREATE TABLE interactions (
            id text primary key, created real not null, agent text not null, version text not null,
            revision text not null, key text not null, user text, conversation text not null, parent text,
            messages blob, metadata text not null, reply text not null, finish_reason text, status text not null,
            error text, seconds real not null, fingerprint text, idempotency_key text
        , pinned integer not null default 0, canary text, opted_out integer not null default 0, outage integer not null default 0, faulty integer not null default 0, tokens integer not null default 0, stored integer not null default 1, background integer not null default 0, external_id text, choice_of text, approved text not null default '[]');
INSERT INTO "interactions" VALUES('chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1',1.79836912485579729077e+09,'support','base','882f1c2dcdee','anonymous','u-1','chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1',NULL,X'EFDCC6B67559A14A9C5B3A46A73DA8DC','{}','{"role":"assistant","content":"Sent to the desk."}','stop','completed',NULL,4.94315624237060546875e-02,'1e726c75de638a35a73a5ba954778f4f',NULL,0,NULL,0,0,0,28,1,0,NULL,NULL,'[]');
INSERT INTO "interactions" VALUES('resp_06639b70e04527edf094248596e9b0fca161f992',1.79836912509058284752e+09,'support','base','882f1c2dcdee','anonymous','u-2','resp_06639b70e04527edf094248596e9b0fca161f992',NULL,X'758F78C8965BF01FE2F64CDE232B4C4B','{}','{"role":"assistant","content":"Hello there!"}','stop','completed',NULL,2.586841583251953125e-03,'7bfe4123243232e5bebb2f87dea6c960',NULL,0,NULL,0,0,0,5,1,0,NULL,NULL,'[]');
INSERT INTO "interactions" VALUES('chatcmpl-06639b70ec27a4edf0949b2465fab781f40eeae5',1.79836912586945581434e+09,'support','v1','882f1c2dcdee','anonymous',NULL,'chatcmpl-06639b70ec27a4edf0949b2465fab781f40eeae5',NULL,X'2665E2DEDFEF085EA73E79CDEE565AFA','{}','{"role":"assistant","content":"Done."}','stop','completed',NULL,7.256984710693359375e-03,'c44386e55e8d4e58cbcab9515e4960dd',NULL,0,NULL,0,0,0,6,1,0,NULL,NULL,'[]');
CREATE TABLE judgements (
            interaction text not null, judge text not null, created real not null, score real,
            primary key (interaction, judge)
        );
CREATE TABLE key_usage (
            key text not null, unit text not null, period integer not null, amount integer not null,
            primary key (key, unit)
        );
CREATE TABLE learners (id text primary key, expires real not null, occupation text not null);
CREATE TABLE lesson_uses (lesson text not null, interaction text not null, primary key (lesson, interaction))
            without rowid;
CREATE TABLE lessons (
            id text primary key, agent text not null, created real not null, changed real not null, request text,
            text text, interaction text, feedback integer, user text, edited integer not null, learned_by text
        );
INSERT INTO "lessons" VALUES('lesson_e378b99e6c3c','support',1.79836912511092257495e+09,1.79836912583771085741e+09,'Grüße','the right answer is "Hello!"','resp_06639b70e04527edf094248596e9b0fca161f992',2,'u-2',0,NULL);
CREATE TABLE links (hash blob primary key, previous blob, data blob not null);
INSERT INTO "links" VALUES(X'38EAE215E81CA5A36DCB0B7336E1129B',NULL,X'6D010000530000004E0000004E00000013010000C6000000370100003E0000003E010000DC0000006C0100006D0100006B010000C600000021010000660100004E0100000D0000006C0100006D01000041010000C6000000200100004301000044010000630100000D0000006C0100006D0100002501000062010000C60000006E010000C6000000160100005F0100000301000000010000370100003E0000003E0100000D010000000100006801000003010000000100005A0000003B000000010000001B0100003B00000003010000DC0000003B000000010000001A0100003B0000001E0100001E010000C60000006F0100006C0100006D01000053000000');
INSERT INTO "links" VALUES(X'47E4D45558DAA45AC2188905F8ABDF6B',NULL,X'7B22726F6C65223A2273797374656D222C22636F6E74656E74223A22526F757465206576657279207469636B65742E227D');
INSERT INTO "links" VALUES(X'541B031682FFD6465A03B1AF5D3238DE',NULL,X'6D010000530000004E0000004E00000013010000C6000000370100003E0000003E010000DC0000006C0100006D0100006B010000C600000021010000660100004E0100000D0000006C0100006D01000041010000C6000000200100004301000044010000630100000D0000006C0100006D0100002501000062010000C6000000');
INSERT INTO "links" VALUES(X'B13EFADE637A47EA432C50251B709694',X'38EAE215E81CA5A36DCB0B7336E1129B',X'4E0000004E0000004B000000C6000000220100000B01000055010000DC0000001A010000460100000D0000006C0100006D0100002501000062010000C6000000');
INSERT INTO "links" VALUES(X'BCB4BBD863456C9C5FE65BBC9CC09341',X'C6EC708161D98F76783E1EC12345610E',X'7B22726F6C65223A22746F6F6C222C22746F6F6C5F63616C6C5F6964223A2263616C6C5F315F30222C22636F6E74656E74223A2253656E7420746F20746865206361726473206465736B2E227D');
INSERT INTO "links" VALUES(X'C6EC708161D98F76783E1EC12345610E',X'E055F5F59FE819814107FA80878A7094',X'7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A22222C22746F6F6C5F63616C6C73223A5B7B226964223A2263616C6C5F315F30222C2274797065223A2266756E6374696F6E222C2266756E6374696F6E223A7B226E616D65223A22726F7574655F7469636B6574222C22617267756D656E7473223A227B5C226465736B5C223A205C2263617264735C227D227D7D5D7D');
INSERT INTO "links" VALUES(X'D340B5C15329A89AB2E3B2CC6E79261B',NULL,X'7B2274797065223A2266756E6374696F6E222C2266756E6374696F6E223A7B226E616D65223A22726F7574655F7469636B6574222C226465736372697074696F6E223A2253656E6420746865207469636B657420746F2061206465736B2E222C22706172616D6574657273223A7B2274797065223A226F626A656374222C2270726F70657274696573223A7B226465736B223A7B22656E756D223A5B226361726473222C227061796D656E7473222C226672617564222C226163636F756E7473225D2C2274797065223A22737472696E67227D7D2C227265717569726564223A5B226465736B225D7D7D7D');
INSERT INTO "links" VALUES(X'E055F5F59FE819814107FA80878A7094',X'47E4D45558DAA45AC2188905F8ABDF6B',X'7B22726F6C65223A2275736572222C22636F6E74656E74223A224D792063617264206973206C6F73742E227D');
INSERT INTO "links" VALUES(X'EFDCC6B67559A14A9C5B3A46A73DA8DC',NULL,X'7B22726F6C65223A2275736572222C22636F6E74656E74223A224D792063617264206973206C6F73742E227D');
INSERT INTO "links" VALUES(X'58CBE8B9C03CF068E6DD610997BCCBB9',X'47E4D45558DAA45AC2188905F8ABDF6B',X'7B22726F6C65223A2275736572222C22636F6E74656E74223A224772C3BCC39F65227D');
INSERT INTO "links" VALUES(X'758F78C8965BF01FE2F64CDE232B4C4B',NULL,X'7B22726F6C65223A2275736572222C22636F6E74656E74223A224772C3BCC39F65227D');
INSERT INTO "links" VALUES(X'8B3847992BD359B57C29274D7C13EBB5',NULL,X'7B2274797065223A226D657373616765222C22726F6C65223A2275736572222C22636F6E74656E74223A5B7B2274797065223A22696E7075745F74657874222C2274657874223A224772C3BCC39F65227D5D2C22737461747573223A22636F6D706C65746564222C226964223A226D73675F3637363563303964643434303336613733373033633930366233326338373937227D');
INSERT INTO "links" VALUES(X'9BD443D75157101444C66EBD441D34F7',NULL,X'6D010000530000004E0000004E00000013010000C6000000370100003E0000003E010000DC0000006C0100006D0100006B010000C600000021010000660100004E0100000D0000006C0100006D01000041010000C600000026000000510000007F000000780000007F000000FD000000440000006C0100006D0100002501000062010000C6000000');
INSERT INTO "links" VALUES(X'CC9666CC03201B8113828CC9AF777A0E',X'8B3847992BD359B57C29274D7C13EBB5',X'7B226964223A226D63706C5F303636333962373065303435323765646630393432343835393665396230666361313631663939325F30222C2274797065223A226D63705F6C6973745F746F6F6C73222C227365727665725F6C6162656C223A2268656C706465736B222C22746F6F6C73223A5B5D2C226572726F72223A6E756C6C7D');
INSERT INTO "links" VALUES(X'D6246D40D934A63D120AF7005C74BC27',NULL,X'7B226D6F64656C223A22737570706F7274222C22696E737472756374696F6E73223A6E756C6C2C2270726576696F75735F726573706F6E73655F6964223A6E756C6C2C22746F6F6C5F63686F696365223A226175746F222C22706172616C6C656C5F746F6F6C5F63616C6C73223A747275652C226D61785F746F6F6C5F63616C6C73223A6E756C6C2C226D61785F6F75747075745F746F6B656E73223A6E756C6C2C2274656D7065726174757265223A6E756C6C2C22746F705F70223A6E756C6C2C22746F705F6C6F6770726F6273223A302C227472756E636174696F6E223A226175746F222C2273746F7265223A747275652C2274657874223A7B22666F726D6174223A7B2274797065223A2274657874227D7D2C22726561736F6E696E67223A7B226566666F7274223A6E756C6C2C2273756D6D617279223A6E756C6C7D2C22746F6F6C73223A5B5D2C226C6973746564223A7B2268656C706465736B223A5B7B226E616D65223A22726F7574655F7469636B6574222C226465736372697074696F6E223A2253656E6420746865207469636B657420746F2061206465736B2E222C22616E6E6F746174696F6E73223A7B22726561645F6F6E6C79223A66616C73657D2C22696E7075745F736368656D61223A7B2274797065223A226F626A656374222C2270726F70657274696573223A7B226465736B223A7B22656E756D223A5B226361726473222C227061796D656E7473222C226672617564222C226163636F756E7473225D2C2274797065223A22737472696E67227D7D2C227265717569726564223A5B226465736B225D7D7D5D7D7D');
INSERT INTO "links" VALUES(X'FFC871DD936B175F603A736916ABEBD3',X'CC9666CC03201B8113828CC9AF777A0E',X'7B226964223A226D73675F303636333962373065303435323765646630393432343835393665396230666361313631663939325F31222C2274797065223A226D657373616765222C22726F6C65223A22617373697374616E74222C22636F6E74656E74223A5B7B2274797065223A226F75747075745F74657874222C2274657874223A2248656C6C6F20746865726521222C22616E6E6F746174696F6E73223A5B5D2C226C6F6770726F6273223A5B5D7D5D2C22737461747573223A22636F6D706C65746564227D');
INSERT INTO "links" VALUES(X'2665E2DEDFEF085EA73E79CDEE565AFA',NULL,X'7B22726F6C65223A2275736572222C22636F6E74656E74223A2248656C6C6F227D');
INSERT INTO "links" VALUES(X'C911D190A32C55F313EDD644D954E4DC',X'47E4D45558DAA45AC2188905F8ABDF6B',X'7B22726F6C65223A2275736572222C22636F6E74656E74223A2248656C6C6F227D');
INSERT INTO "links" VALUES(X'FDCDC82815A55F77AF04E277AC275B36',NULL,X'6D010000530000004E0000004E00000013010000C6000000370100003E0000003E010000DC0000006C0100006D0100006B010000C600000021010000660100004E0100000D0000006C0100006D01000041010000C60000001F010000310100006C0100006D0100002501000062010000C6000000');
CREATE TABLE outcomes (
            interaction text primary key, agent text not null, revision text not null, run text not null,
            reason text, replayable integer not null
        , held_out integer not null default 0);
INSERT INTO "outcomes" VALUES('resp_06639b70e04527edf094248596e9b0fca161f992','support','882f1c2dcdee','run_83dc168aba333cdedf2728b5',NULL,1,0);
INSERT INTO "outcomes" VALUES('chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1','support','882f1c2dcdee','run_83dc168aba333cdedf2728b5',NULL,1,0);
CREATE TABLE quarantines (
            id text primary key, created real not null, agent text not null, since real, until real, tool text,
            key text, revision text, version text, reason text
        );
CREATE TABLE responses (interaction text primary key, settings blob, items blob, outputs integer not null);
INSERT INTO "responses" VALUES('resp_06639b70e04527edf094248596e9b0fca161f992',X'D6246D40D934A63D120AF7005C74BC27',X'FFC871DD936B175F603A736916ABEBD3',2);
CREATE TABLE revisions (hash text primary key, definition text not null);
INSERT INTO "revisions" VALUES('882f1c2dcdee','{"system":"Route every ticket.","tools":[{"type":"function","function":{"name":"route_ticket","description":"Send the ticket to a desk.","parameters":{"type":"object","properties":{"desk":{"enum":["cards","payments","fraud","accounts"],"type":"string"}},"required":["desk"]}}}],"sampling":{"temperature":1.0,"top_p":1.0}}');
CREATE TABLE runs (
            id text primary key, agent text not null, status text not null, trigger text not null,
            created real not null, finished real, version text, reason text, metrics text not null
        , holder text, held_until real not null default 0);
INSERT INTO "runs" VALUES('run_83dc168aba333cdedf2728b5','support','done','request',1.79836912511947774888e+09,1.79836912546003270148e+09,'v1','waiting for the operator, since learner.promote is "manual"','{"new":2,"replayed":0,"imported":0,"amended":1,"model_labelled":0,"signal_problems":[],"left_out":{},"backlog":0,"rebuilt":false,"steps":1,"non_finite_steps":0,"loss":84.77353600458632,"learning_rate":0.33403684468773814,"kept":1.0,"before":{"kl":0.0,"valid_calls":1.958402152052846e-66},"after":{"kl":0.00987476834048284,"valid_calls":6.273967389939637e-62},"losses":[84.7735]}','b0981955ce5ea577',1.79836915513015151027e+09);
CREATE TABLE set_aside (
            interaction text not null, quarantine text not null, primary key (interaction, quarantine)
        );
CREATE TABLE settings (name text primary key, value blob not null);
INSERT INTO "settings" VALUES('id_secret',X'4B0025738AD3C0B303079174F86F0BEE3C33E78FFDFF7CA5446EE820E8442D07');
CREATE TABLE spending (judge text not null, day integer not null, calls integer not null,
            primary key (judge, day));
CREATE TABLE standings (subject text primary key, kind text not null, name text, standing text not null);
INSERT INTO "standings" VALUES('a64549b1b154c21e8cff544c6a9709e4','user','u-2','trusted');
CREATE TABLE steps (
            interaction text not null, number integer not null, base_model text not null, version text not null,
            revision text not null, origin text not null, sampling text not null, constrained integer not null,
            messages blob, tools blob, prompt_token_ids blob, token_ids blob not null, logprobs blob not null,
            logprobs_mode text not null, usage text not null, content text not null, reasoning text not null,
            tool_calls text not null, tool_results text not null, finish_reason text, replica text, purpose text not null default 'act', covers text, lessons text not null default '[]',
            primary key (interaction, number)
        );
INSERT INTO "steps" VALUES('chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1',0,'model','base','882f1c2dcdee','sampled','{"temperature":1.0,"top_p":1.0,"top_k":-1,"min_p":0.0,"presence_penalty":0.0,"frequency_penalty":0.0,"repetition_penalty":1.0}',0,X'E055F5F59FE819814107FA80878A7094',X'D340B5C15329A89AB2E3B2CC6E79261B',X'541B031682FFD6465A03B1AF5D3238DE',X'6E010000C6000000160100005F0100000301000000010000370100003E0000003E0100000D010000000100006801000003010000450100001B01000003010000000100001A01000059010000C60000006F0100006C010000',X'000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE000080BE','raw','{"prompt_tokens":32,"completion_tokens":22}','','','[{"id":"call_1_0","type":"function","function":{"name":"route_ticket","arguments":"{\"desk\": \"cards\"}"}}]','[{"call_id":"call_1_0","name":"route_ticket","content":"Sent to the cards desk.","failed":false,"seconds":0.01343689799978165,"outage":false}]','tool_calls','127.0.0.1:39411','act',NULL,'[]');
INSERT INTO "steps" VALUES('chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1',1,'model','base','882f1c2dcdee','sampled','{"temperature":1.0,"top_p":1.0,"top_k":-1,"min_p":0.0,"presence_penalty":0.0,"frequency_penalty":0.0,"repetition_penalty":1.0}',0,X'BCB4BBD863456C9C5FE65BBC9CC09341',X'D340B5C15329A89AB2E3B2CC6E79261B',X'B13EFADE637A47EA432C50251B709694',X'220100000B01000055010000460100000D0000006C010000',X'000080BE000080BE000080BE000080BE000080BE000080BE','raw','{"prompt_tokens":80,"completion_tokens":6}','Sent to the desk.','','[]','[]','stop','127.0.0.1:39411','act',NULL,'[]');
INSERT INTO "steps" VALUES('resp_06639b70e04527edf094248596e9b0fca161f992',0,'model','base','882f1c2dcdee','sampled','{"temperature":1.0,"top_p":1.0,"top_k":-1,"min_p":0.0,"presence_penalty":0.0,"frequency_penalty":0.0,"repetition_penalty":1.0}',0,X'58CBE8B9C03CF068E6DD610997BCCBB9',X'D340B5C15329A89AB2E3B2CC6E79261B',X'9BD443D75157101444C66EBD441D34F7',X'1F0100003101000056010000000000006C010000',X'000080BE000080BE000080BE000080BE000080BE','raw','{"prompt_tokens":34,"completion_tokens":5}','Hello there!','','[]','[]','stop','127.0.0.1:39411','act',NULL,'[]');
INSERT INTO "steps" VALUES('chatcmpl-06639b70ec27a4edf0949b2465fab781f40eeae5',0,'model','v1','882f1c2dcdee','sampled','{"temperature":1.0,"top_p":1.0,"top_k":-1,"min_p":0.0,"presence_penalty":0.0,"frequency_penalty":0.0,"repetition_penalty":1.0}',0,X'C911D190A32C55F313EDD644D954E4DC',X'D340B5C15329A89AB2E3B2CC6E79261B',X'FDCDC82815A55F77AF04E277AC275B36',X'230000004E0000004D000000440000000D0000006C010000',X'000080BE000080BE000080BE000080BE000080BE000080BE','raw','{"prompt_tokens":29,"completion_tokens":6}','Done.','','[]','[]','stop','127.0.0.1:39411','act',NULL,'[]');
CREATE TABLE trained_on (
            agent text not null, version text not null, interaction text not null,
            primary key (agent, version, interaction)
        ) without rowid;
INSERT INTO "trained_on" VALUES('support','v1','chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1');
INSERT INTO "trained_on" VALUES('support','v1','resp_06639b70e04527edf094248596e9b0fca161f992');
CREATE TABLE versions (
            agent text not null, name text not null, parent text not null, state text not null,
            adapter text not null unique, base_model text not null, revision text not null, recipe text not null,
            evidence text not null, probe text not null, run text not null, created real not null, reason text,
            replaced text, erase_by real, doomed integer not null default 0, pruned integer not null default 0, asked_for real, primary key (agent, name)
        );
INSERT INTO "versions" VALUES('support','v1','base','live','support-v1-df2728b5be5588cd','model','882f1c2dcdee','thumbs','{"new":2,"replayed":0,"imported":0,"amended":1,"model_labelled":0,"signal_problems":[],"left_out":{},"backlog":0,"rebuilt":false,"steps":1,"non_finite_steps":0,"loss":84.77353600458632,"learning_rate":0.33403684468773814,"kept":1.0,"before":{"kl":0.0,"valid_calls":1.958402152052846e-66},"after":{"kl":0.00987476834048284,"valid_calls":6.273967389939637e-62},"losses":[84.7735]}','{"messages": [{"role": "user", "content": "probe"}], "prompt_token_ids": [1], "logprobs": [-0.5, -3.0], "base_logprobs": [-1.0, -2.0]}','run_83dc168aba333cdedf2728b5',1.79836912543450617787e+09,NULL,'base',NULL,0,0,1.79836912584616804124e+09);
CREATE TABLE watches (agent text primary key, revision text not null, since real not null, best text);
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX interactions_by_fingerprint on interactions (fingerprint);
CREATE UNIQUE INDEX interactions_by_idempotency_key on interactions (idempotency_key)
            where idempotency_key is not null;
CREATE INDEX feedback_by_run on feedback (run);
CREATE INDEX versions_by_state on versions (state);
CREATE INDEX trained_on_by_interaction on trained_on (interaction);
CREATE INDEX runs_by_agent on runs (agent, created);
CREATE INDEX runs_by_status on runs (status, created)
    ;
CREATE INDEX interactions_by_user on interactions (user) where user is not null;
CREATE INDEX feedback_by_user on feedback (user) where user is not null;
CREATE INDEX links_by_previous on links (previous);
CREATE INDEX interactions_by_messages on interactions (messages);
CREATE INDEX steps_by_messages on steps (messages);
CREATE INDEX steps_by_tools on steps (tools);
CREATE INDEX steps_by_prompt on steps (prompt_token_ids);
CREATE INDEX outcomes_held_out on outcomes (agent, revision, interaction) where held_out;
CREATE INDEX versions_to_erase on versions (erase_by) where erase_by is not null;
CREATE INDEX decisions_by_agent on decisions (agent, id);
CREATE INDEX decisions_to_announce on decisions (id) where not announced;
CREATE INDEX interactions_by_external_id on interactions (external_id) where external_id is not null;
CREATE INDEX interactions_by_first_choice on interactions (choice_of) where choice_of is not null;
CREATE INDEX interactions_by_conversation on interactions (conversation) where conversation != id;
CREATE INDEX interactions_by_age on interactions (replace(id, 'resp_', 'chatcmpl-'));
CREATE INDEX interactions_by_agent on interactions (agent, replace(id, 'resp_', 'chatcmpl-'));
CREATE INDEX interactions_by_canary on interactions (canary, replace(id, 'resp_', 'chatcmpl-'))
            where canary is not null;
CREATE INDEX outcomes_to_replay on outcomes (agent, revision, replace(interaction, 'resp_', 'chatcmpl-'))
            where replayable;
CREATE INDEX steps_by_covers on steps (covers) where covers is not null;
CREATE INDEX responses_by_settings on responses (settings);
CREATE INDEX responses_by_items on responses (items);
CREATE INDEX image_uses_by_image on image_uses (image);
CREATE UNIQUE INDEX feedback_by_rater
            on feedback (interaction, target, part, key, ifnull(user, ''), source, ifnull(signal, ''));
CREATE INDEX judgements_by_judge on judgements (judge, created);
CREATE INDEX lessons_by_agent on lessons (agent, changed);
CREATE INDEX lessons_by_interaction on lessons (interaction);
CREATE INDEX lessons_to_write on lessons (id) where text is null;
CREATE INDEX lesson_uses_by_interaction on lesson_uses (interaction);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('feedback',3);
COMMIT;
