from broker.runtime import poll_requests


def saved_waits(broker):
    with broker.open_database() as database, database.read() as db:
        return sum(saved.question.waiting for saved in poll_requests.load(db).values())


def problem(response):
    return response.status_code, response.json().get("code")
