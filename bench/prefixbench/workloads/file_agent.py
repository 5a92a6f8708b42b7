"""The system prompt and tools of the file agent."""

from prefixbench.core.messages import function_tool

SYSTEM_PROMPT = (
    "You answer questions about a code repository that you can inspect but not change. "
    "Work in small steps: say briefly what you need to learn, call one tool, and read its result. "
    "Locate files with find, search their text with grep, and open them with read_file. "
    "Prefer a narrow search to reading a whole file. Report only what the files show, and name the "
    "file for each claim. Once you know the answer, give it without calling a tool."
)

TOOLS = (
    function_tool(
        "read_file",
        "Return lines of a text file.",
        {
            "file_path": {"type": "string"},
            "offset": {"type": "integer", "description": "First line, from 0"},
            "size": {"type": "integer", "description": "Number of lines"},
        },
        ["file_path"],
    ),
    function_tool(
        "find",
        "List files whose name matches a glob.",
        {"pattern": {"type": "string"}, "directory": {"type": "string"}},
        ["pattern"],
    ),
    function_tool(
        "grep",
        "Search a file or directory for a regular expression.",
        {"pattern": {"type": "string"}, "file_path": {"type": "string"}, "directory": {"type": "string"}},
        ["pattern"],
    ),
)
