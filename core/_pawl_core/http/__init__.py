"""HTTP plumbing that the gateway and the engine share."""

from _pawl_core.http.access import bearer_token, has_bearer_token, is_loopback, require_local_origin
from _pawl_core.http.app import error_response, json_response, new_app, with_shortcut
from _pawl_core.http.bodies import MAX_BODY_BYTES, read_body, read_object, too_large
from _pawl_core.http.client import HttpClient, HttpError
from _pawl_core.http.server import listen, run_server
from _pawl_core.http.streams import SSE_DONE, EventStream, Write, relay, sse, while_connected
