"""Reads the messages that the `run_cell` fixture returns."""


def widget_changes(messages, key):
    states = [m["content"]["data"]["state"] for m in messages if m["msg_type"] == "comm_msg"]
    return [str(state[key]).replace("\u2007", " ") for state in states if key in state]


def printed(messages):
    return "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
