"""Seeded text that tokenises like the code, logs and search results of a software project."""

from collections.abc import Callable, Iterable, Iterator
from random import Random

from prefixbench.core.estimate import estimate_tokens

NOUNS = """account address archive asset audit backup badge balance basket batch booking branch broker bucket budget
bundle cache calendar carrier catalog channel charge claim client cluster column comment contract coupon cursor
customer dataset deposit device digest domain draft driver entry event export feature feed filter folder forecast
gateway grant group header image index invoice item journal label layout lease ledger license limit listing locale
manifest member message metric mirror module notice offer order owner packet parcel partner patch payment permit
plan policy price product profile project queue quota rating receipt record refund region release report request
review route rule sample schedule schema segment sensor session shard shipment signal snapshot source station status
stock stream survey target tariff template tenant ticket token topic transfer upload vendor version volume voucher
wallet window worker zone""".split()
VERBS = """apply build cancel check clean close collect compare compute convert copy create decode delete encode
expire fetch find flush format group list load lock merge move notify open parse prepare publish rank read refresh
register remove render reserve resolve restore retry save scan send sort split store submit sync update validate
verify write""".split()
STATES = """active archived broken closed default duplicate empty expired external failed hidden invalid late local
locked missing nested new partial pending primary recent remote shared stale unknown unused valid""".split()
ERRORS = ("ValueError", "KeyError", "TimeoutError", "LookupError", "PermissionError", "ConnectionError")
TYPES = ("int", "str", "bool", "float", "bytes", "Path", "list[str]", "dict[str, int]", "datetime")


def take(lines: Iterable[str], tokens: int) -> list[str]:
    """The leading lines that together come closest to a size, and at least one."""
    taken: list[str] = []
    for line in lines:
        size = estimate_tokens.__wrapped__(line) + 1
        if taken and tokens < size / 2:
            break
        taken.append(line)
        tokens -= size
    return taken


def endless(make: Callable[[], str]) -> Iterator[str]:
    while True:
        yield make()


class Writer(Random):
    def noun(self) -> str:
        return self.choice(NOUNS)

    def verb(self) -> str:
        return self.choice(VERBS)

    def state(self) -> str:
        return self.choice(STATES)

    def function(self) -> str:
        return f"{self.verb()}_{self.noun()}"

    def hex(self, digits: int) -> str:
        return f"{self.getrandbits(4 * digits):0{digits}x}"

    def path(self, suffix: str = ".py") -> str:
        return f"{self.choice(('src', 'lib', 'services', 'tests'))}/{self.noun()}/{self.function()}{suffix}"

    def sentence(self) -> str:
        a, b, verb, state = self.noun(), self.noun(), self.verb(), self.state()
        return self.choice(
            (
                f"We {verb} each {state} {a} before the {b} is written.",
                f"If the {a} is {state}, {verb} its {b} and try once more.",
                f"The {a} service may {verb} up to {self.randint(2, 500)} {b} rows at a time.",
                f"Never {verb} the {a} while its {b} is {state}.",
                f"Callers expect {self.function()} to {verb} the {state} {a} first.",
                f"One {a} belongs to exactly one {b}, even when that is {state}.",
                f"Since release {self.randint(1, 9)}.{self.randint(0, 30)}, workers {verb} the {a} by {b}.",
            )
        )

    def prose(self, tokens: int) -> str:
        return " ".join(take(endless(self.sentence), tokens))

    def statement(self) -> str:
        a, b, call, state = self.noun(), self.noun(), self.function(), self.state()
        return self.choice(
            (
                f"{a} = {call}({b}, timeout={self.randint(1, 90)})",
                f"{a}s = [row for row in {b}.rows if not row.{state}]",
                f'if {a}.{b} is None:\n    raise {self.choice(ERRORS)}(f"{state} {a}: {{{a}.id}}")',
                f"for {a} in {b}.{self.verb()}():\n    {call}({a}, {state}=True)",
                f'log.{self.choice(("debug", "info", "warning"))}("{self.verb()} {a} %s", {b}.name)',
                f"with {call}({a}) as {b}:\n    {b}.{self.verb()}()",
                f'{a}["{b}_count"] += len({state}_{b}s)',
                f"try:\n    {a} = self.{call}({b})\nexcept {self.choice(ERRORS)}:\n    {a} = None",
                f"# {self.sentence()}",
            )
        )

    def signature(self) -> str:
        parameters = ", ".join(f"{noun}: {self.choice(TYPES)}" for noun in self.sample(NOUNS, self.randint(1, 3)))
        return f"def {self.function()}({parameters}) -> {self.choice(TYPES)}:"

    def code(self) -> Iterator[str]:
        for _ in range(self.randint(1, 3)):
            yield f"from {self.noun()}.{self.noun()} import {self.function()}"
        while True:
            yield from ("", self.signature())
            for _ in range(self.randint(2, 6)):
                yield from (f"    {line}" for line in self.statement().split("\n"))
            yield f"    return {self.noun()}"

    def log(self) -> Iterator[str]:
        second = self.randrange(80_000)
        while True:
            second += self.randint(0, 9)
            stamp = f"{second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}"
            source = f"{self.noun()}.{self.verb()}"
            if self.random() < 0.08:
                yield f"{stamp} ERROR {source} {self.choice(ERRORS)}: {self.state()} {self.noun()}"
                yield f'  File "{self.path()}", line {self.randint(5, 400)}, in {self.function()}'
            else:
                detail = f"{self.noun()}={self.hex(4)} took {self.randint(1, 900)}ms"
                yield f"{stamp} {self.choice(('INFO', 'INFO', 'DEBUG'))} {source} {self.state()} {detail}"

    def call_site(self, name: str) -> str:
        a, b = self.noun(), self.noun()
        return self.choice(
            (f"{a} = {name}({b})", f"from {a}.{b} import {name}", f"return {name}({a}, {self.state()}=True)")
        )
