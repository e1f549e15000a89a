"""What the broker remembers."""

from broker.store.columns import Base
from broker.store.tables.access import SignIn, Token
from broker.store.tables.health import Master, Outage, SourceHealth
from broker.store.tables.instances import Attribute, Ban, Instance, Key, Label
from broker.store.tables.log import Event, Head
from broker.store.tables.replicas import Change, Lease, PollRequest
from broker.store.tables.webhooks import Attempt, Endpoint, EndpointState

__all__ = [
    "Attempt",
    "Attribute",
    "Ban",
    "Change",
    "Endpoint",
    "EndpointState",
    "Event",
    "Head",
    "Instance",
    "Key",
    "Label",
    "Lease",
    "Master",
    "Outage",
    "PollRequest",
    "SignIn",
    "SourceHealth",
    "Token",
    "metadata",
]

metadata = Base.metadata
