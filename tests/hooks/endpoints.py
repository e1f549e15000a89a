"""An endpoint as an operator handles it, and what time would do to it."""

from sqlalchemy import delete, update

from broker.store.tables import Endpoint, Event, Head
from tests.support.broker import PROJECT, SOURCE, eventually

OTHER = "acme-test"
TWO_PROJECTS = [SOURCE, {**SOURCE, "project": OTHER}]
DATABASES = {**SOURCE, "name": "databases", "project": PROJECT, "labels": {"role": "db"}}


class Hook:
    def __init__(self, broker, url, http=None, **fields):
        self.broker = broker
        created = (http or broker.http).post("/v1/webhooks", json={"url": url, **fields})
        assert created.status_code == 201, created.text
        self.id, self.secret = created.json()["id"], created.json()["secret"]
        self.path = f"/v1/webhooks/{self.id}"

    def view(self):
        return self.broker.get(self.path)

    def attempts(self, **query):
        return self.broker.get(f"{self.path}/attempts", **query)["attempts"]

    def do(self, act, expect=200, **body):
        response = self.broker.http.post(f"{self.path}/{act}", json=body or None)
        assert response.status_code == expect, response.text
        return response.json()

    def until(self, **wanted):
        return eventually(lambda: wanted.items() <= (view := self.view()).items() and view)

    def backdate(self, **times):
        with self.broker.open_database() as database, database.write() as tx:
            tx.session.merge(Endpoint(id=self.id, **times))


def prune(broker, revision):
    with broker.open_database() as database, database.write() as tx:
        tx.session.execute(delete(Event).where(Event.revision <= revision))
        tx.session.execute(update(Head).values(pruned_revision=revision))
