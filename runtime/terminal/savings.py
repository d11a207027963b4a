"""The ledger as `status` shows it."""

import time
from decimal import Decimal
from pathlib import Path

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.gateway.keys import KeyStore
from minicpm_runtime.gateway.monitoring.ledger import Ledger, Statement, Totals
from minicpm_runtime.runtime.terminal.columns import columns

HEADINGS = ("", "ANSWERS", "LOCAL", "CLOUD IN", "CACHED", "CLOUD OUT", "SPEND", "EST. SAVING")


def print_savings(home: Path) -> None:
    """Prints the ledger of a home folder, unless it is empty."""
    try:
        statement = Ledger(home).statement()
        if statement.accounts:
            print(_describe(statement, {key.id: key.name for key in KeyStore(home).all()}))
    except MiniCPMError as error:
        print(f"The savings cannot be shown. {error}")


def _describe(statement: Statement, key_names: dict[str, str]) -> str:
    """Returns a row for each route and key, and the total, with a note on whatever the spend leaves out."""
    total = statement.total
    rows = [_row(f"route {route}", totals) for route, totals in statement.by_route.items()]
    for key_id, totals in statement.by_key.items():
        rows.append(_row(f"key {key_id}" + (f" ({key_names[key_id]})" if key_id in key_names else ""), totals))
    lines = [f"Since {time.strftime('%Y-%m-%d', time.localtime(statement.since))}:"]
    lines += [f"  {line}" for line in columns([HEADINGS, *rows, _row("in all", total)])]
    if total.unpriced_calls:
        lines.append(f"Cloud calls to targets with no `prices`, left out of the spend: {total.unpriced_calls:,}")
    if total.unreported_calls:
        lines.append(f"Cloud calls that gave no final token count, and may cost more: {total.unreported_calls:,}")
    return "\n".join(lines)


def _row(label: str, totals: Totals) -> tuple[str, ...]:
    answers = totals.local_answers + totals.cloud_answers
    share = "-" if totals.local_share is None else f"{totals.local_share:.0%}"
    tokens = (f"{count:,}" for count in (totals.prompt_tokens, totals.cached_tokens, totals.completion_tokens))
    return label, f"{answers:,}", share, *tokens, _money(totals.spend), _money(totals.estimated_saving)


def _money(amount: Decimal) -> str:
    return f"{amount:,.4f}" if amount else "-"
