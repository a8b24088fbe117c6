"""The tools of a Responses request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from omlx_lite.api.protocols.tools import ToolName, create_custom_tool, join_descriptions
from omlx_lite.api.validation import RequestModel, ToolList
from omlx_lite.errors import RequestError
from omlx_lite.types import Json, Tool

TOOL_SEARCH = "tool_search"


class ToolParam(RequestModel, extra="allow"):
    type: str = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    format: Json = {}  # of a custom tool
    execution: str = "server"  # of a tool search
    tools: ToolList["ToolParam"] = []  # of a namespace

    def serialize_tool(self) -> Json:
        fields = self.model_dump(exclude_unset=True) | {"type": self.type}
        required = {"description": None, "parameters": None, "strict": False}
        return required | fields if self.type == "function" else fields


class ToolIdentity(NamedTuple):
    type: str
    namespace: str | None
    name: str


class ToolSet:
    """The model sees a tool's namespace only where two names collide."""

    def __init__(self, params: Sequence[ToolParam], loaded_params: Sequence[ToolParam]) -> None:
        """`loaded_params` are the tools that input items define."""
        self.builtin_types: list[str] = []
        self._tools: dict[ToolIdentity, Tool] = {}
        for param in params:
            self._add_tool(param, None, param.defer_loading)
        declared_counts = Counter(identity.name for identity in self._tools)
        declared = set(self._tools)
        for param in loaded_params:
            self._add_tool(param, None, True)
        counts = Counter(identity.name for identity in self._tools)
        for identity, tool in self._tools.items():
            # A tool that is loaded later must not rename one in the cached system prompt.
            if (
                identity.namespace
                and (declared_counts if identity in declared else counts)[identity.name] > 1
            ):
                self._tools[identity] = replace(tool, name=f"{identity.namespace}.{identity.name}")
        self.tools = list(self._tools.values())
        self.identities = {tool.name: identity for identity, tool in self._tools.items()}
        self._names = {identity[1:]: name for name, identity in self.identities.items()}

    def get_visible_name(self, namespace: str | None, name: str) -> str:
        return self._names.get((namespace, name), name)

    def _add_tool(
        self,
        param: ToolParam,
        namespace: str | None,
        is_deferred: bool,
        preamble: str | None = None,
    ) -> None:
        name = (
            TOOL_SEARCH if param.type == TOOL_SEARCH and param.execution == "client" else param.name
        )
        if param.type == "namespace":
            for index, member in enumerate(param.tools):
                self._add_tool(
                    member,
                    name,
                    is_deferred or member.defer_loading,
                    None if index else param.description,
                )
        elif param.type in ("function", "custom") or name == TOOL_SEARCH:
            if not name:
                raise RequestError(f"tools: a {param.type} tool needs a name.", param="tools")
            description = join_descriptions(preamble, param.description)
            tool = Tool(name, description, param.parameters, param.strict)
            tool = (
                create_custom_tool(name, description, param.format)
                if param.type == "custom"
                else tool
            )
            self._tools.setdefault(
                ToolIdentity(param.type, namespace, name), replace(tool, is_deferred=is_deferred)
            )
        else:
            self.builtin_types.append(param.type)
