"""What the speculation benchmark asks. A model wrote these texts, and nothing was tuned on them."""

from typing import Any, NamedTuple

_MISSPELLED = (
    "The ferry leafs the north pier at seven every mornning, and it dosn't wait for passengers who "
    "are still buying there tickets at the kiosk by the gate.",
    "Please recieve the atached invoice for the repairs to the roof, wich were finished last week, "
    "and tell us if the adress on it is stil correct.",
    "Our team has dicided to postpone the release untill Thursday, becuase two of the tests failed "
    "on older phones and nobody could find the cause in time.",
)
_REPORTS = (
    "The town library will close for six weeks from 3 March while its heating system is replaced. "
    "During that time, books can be returned at the swimming pool on Mill Road, and no fines will "
    "be charged. The children's reading hour moves to the community hall, on Saturdays at ten. The "
    "council expects the new system to cut the building's energy bill by a third.",
    "A bakery in the old harbour district has begun to deliver bread by cargo bicycle. The owner "
    "says that the bicycles are quicker than the van in the narrow streets, and cost far less "
    "to run. Customers can order until nine in the evening for delivery before seven the next "
    "morning. If the trial goes well, the bakery will sell the van in the autumn and hire two more "
    "riders.",
)
_QUESTIONS = (
    "Why does bread go stale, and how can I slow that down?",
    "Give me some advice for a first long bicycle tour.",
    "Explain to a child why the moon changes shape.",
)
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string"} for key in ("organisation", "what_changes", "when")},
    "required": ["organisation", "what_changes", "when"],
    "additionalProperties": False,
}


class Kind(NamedTuple):
    goal: float  # tokens a call, at 16 rows
    prompts: list[str]
    options: dict[str, Any]


KINDS = {
    "proofreading": Kind(
        5,
        [f"Correct the spelling. Reply with only the corrected text.\n\n{t}" for t in _MISSPELLED],
        {},
    ),
    "rewriting and summarising": Kind(
        2.5,
        [
            f"{task}\n\n{t}"
            for task in ("Rewrite this more formally.", "Summarise this.")
            for t in _REPORTS
        ],
        {},
    ),
    "JSON from a text": Kind(
        3, [f"Extract the facts as JSON.\n\n{t}" for t in _REPORTS], {"schema": _SCHEMA}
    ),
    "free chat": Kind(1.7, list(_QUESTIONS), {}),
}
