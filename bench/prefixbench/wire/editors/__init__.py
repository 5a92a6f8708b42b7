"""Shows a client's request in chat form, and writes a changed one back in the client's own API."""

from prefixbench.core.requests import Api
from prefixbench.wire.editors.base import Editor
from prefixbench.wire.editors.chat import ChatEditor
from prefixbench.wire.editors.messages import MessagesEditor
from prefixbench.wire.editors.responses import ResponsesEditor

EDITORS: dict[Api, type[Editor]] = {"chat": ChatEditor, "responses": ResponsesEditor, "messages": MessagesEditor}
