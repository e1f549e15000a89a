-- Written by the engine of release 0.2: web's key is approved, and db's was banned.
BEGIN TRANSACTION;
CREATE TABLE decisions (
                minion_id, instance, place, key, verdict, at, by_operator, bare_key,
                UNIQUE (instance, at, verdict, bare_key, minion_id));
INSERT INTO "decisions" VALUES('web','acme/europe-west1-c/1','acme/europe-west1-c/web-1','-----BEGIN PUBLIC KEY-----
A
A
-----END PUBLIC KEY-----','approved',1798761601.0,0,'-----BEGINPUBLICKEY-----AA-----ENDPUBLICKEY-----');
INSERT INTO "decisions" VALUES('db','acme/europe-west1-c/2','acme/europe-west1-c/web-1','-----BEGIN PUBLIC KEY-----
B
B
-----END PUBLIC KEY-----','approved',1798761601.0,0,'-----BEGINPUBLICKEY-----BB-----ENDPUBLICKEY-----');
INSERT INTO "decisions" VALUES('db','acme/europe-west1-c/2','acme/europe-west1-c/web-1','-----BEGIN PUBLIC KEY-----
B
B
-----END PUBLIC KEY-----','revoked',1798761602.0,1,'-----BEGINPUBLICKEY-----BB-----ENDPUBLICKEY-----');
CREATE TABLE rotation(owed,urgent,"last");
INSERT INTO "rotation" VALUES(1,1,0.0);
CREATE INDEX by_minion_id ON decisions (minion_id);
CREATE INDEX by_key ON decisions (bare_key);
COMMIT;
