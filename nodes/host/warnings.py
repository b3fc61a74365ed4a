"""Showing the pool's warnings on the node that is running, as well as in the console. web/notes.js draws them."""

import logging

from server import PromptServer

from .prompts import running_prompt

EVENT = "h3_pool.warning"


class _ToRunningNode(logging.Handler):
    """Sends each warning to the client that queued the prompt.

    The workers' warnings arrive on other threads, so the node is the server's current one, not the thread's.
    """

    def emit(self, record: logging.LogRecord) -> None:
        server = PromptServer.instance
        node = server.last_node_id
        prompt = running_prompt()
        if prompt and node is not None:
            text = record.getMessage().partition("\n")[0]  # what follows is a stack trace, for the console
            server.send_sync(EVENT, {"workflow": prompt.workflow_id, "node": node, "text": text}, server.client_id)


def show_warnings_on_nodes() -> None:
    logging.getLogger("h3_pool").addHandler(_ToRunningNode(logging.WARNING))
