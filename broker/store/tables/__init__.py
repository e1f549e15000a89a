"""What the broker remembers."""

from broker.store.columns import Base
from broker.store.tables.access import SentForm, SignIn, Token
from broker.store.tables.health import Outage, SourceHealth
from broker.store.tables.instances import Attribute, Ban, Instance, Key, Label, Pause
from broker.store.tables.log import Event, Head, SourceName
from broker.store.tables.masters import Conflict, Master, Minion
from broker.store.tables.replicas import Change, Lease, PollRequest
from broker.store.tables.ssh import HostKeys
from broker.store.tables.waits import Gate
from broker.store.tables.webhooks import Attempt, Endpoint, EndpointState

__all__ = [
    "Attempt",
    "Attribute",
    "Ban",
    "Change",
    "Conflict",
    "Endpoint",
    "EndpointState",
    "Event",
    "Gate",
    "Head",
    "HostKeys",
    "Instance",
    "Key",
    "Label",
    "Lease",
    "Master",
    "Minion",
    "Outage",
    "Pause",
    "PollRequest",
    "SentForm",
    "SignIn",
    "SourceHealth",
    "SourceName",
    "Token",
    "metadata",
]

metadata = Base.metadata
