"""Scores responses by running their programs against the rows' tests, on all cores."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ratchet.recipe.rewards import CodeReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.records import Prompt, Sample
from ratchet.sandbox.sandbox import Job, Sandbox, SandboxFault
from ratchet.score.code.extract import definitions_in, script_in
from ratchet.score.code.guest import checker, peer, program, values
from ratchet.score.code.plan import Plan, plan
from ratchet.score.code.suites import BadTests, Streams, suite_of
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score

_DECIMAL = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class CodeVerifier(Reward):
    def __init__(self, settings: CodeReward, sandbox: SandboxSettings) -> None:
        self._settings, self._sandbox = settings, Sandbox(sandbox)

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        """Parsing stays in this thread. The same program for the same row runs once."""
        threads = ThreadPoolExecutor(self._settings.workers)
        try:
            results: list[Score | Future[Score]] = []
            last, tests, running = None, None, dict[str, Future[Score]]()
            for sample in samples:
                try:
                    if (row := (sample.row, sample.question, sample.answer)) != last:
                        last, running = None, {}
                        tests, last = tests_of(sample, self._settings.tests), row
                except BadTests as error:
                    results.append(Score(None, f"bad_tests: the tests of {sample.prompt_id} {error}"))
                    continue
                if tests is None:
                    results.append(Score(None, "no_tests"))
                elif not sample.finished or not (run := self._prepared(sample, tests)):
                    results.append(Score(0.0))
                else:
                    if (key := repr(run.args[0])) not in running:
                        running[key] = threads.submit(_unless_at_fault, run, sample.prompt_id)
                    results.append(running[key])
            for result in results:
                yield result if isinstance(result, Score) else result.result()
        finally:
            threads.shutdown(cancel_futures=True)

    def _prepared(self, sample: Sample, tests: Plan | Streams) -> partial[float] | None:
        said = without_reasoning(sample.response, [sample.question])
        try:
            if isinstance(tests, Streams):
                return partial(self._run_script, source, tests) if (source := script_in(said)) else None
            return partial(self._run_tests, sources, tests) if (sources := definitions_in(said, tests)) else None
        except (RecursionError, ValueError):  # too deep to walk, or a number too long to write
            return None

    def _run_script(self, source: str, tests: Streams) -> float:
        passed = 0
        for given, expected in tests.cases:
            ending = self._sandbox.run(source, self._settings.timeout, given)
            is_right = ending.exit_code == 0 and _same_output(ending.stdout, expected)
            if ending.limit or not (is_right or self._settings.partial_credit):
                return 0.0
            passed += is_right
        return passed / len(tests.cases)

    def _run_tests(self, sources: list[str], tests: Plan) -> float:
        common = {"names": tests.names, "shared": tests.shared}
        own = {"prelude": f"{tests.prelude}\n{tests.imports}", "source": tests.source, "entries": tests.entries}
        options = {"goes_on": self._settings.partial_credit, "most_bytes": self._sandbox.settings.output_mb * 2**20}
        ending = self._sandbox.run_pair(
            Job([values, peer, checker], common | own | options | {"data": tests.data}),
            Job([values, peer, program], common | {"sources": sources}),
            self._settings.timeout,
        )
        if ending.limit or ending.exit_code or not ending.stderr.startswith("{"):
            return 0.0
        verdict, _ = json.JSONDecoder().raw_decode(ending.stderr)
        if verdict["fault"]:
            hint = ". Add it to sandbox.packages" if verdict["fault"].startswith("ModuleNotFoundError") else ""
            raise BadTests(f"cannot be used ({verdict['fault']:.200}){hint}")
        if verdict["is_right"] or not self._settings.partial_credit:
            return float(verdict["is_right"])
        return verdict["passed"] / (tests.cases + (verdict["passed"] >= tests.cases))  # something else then failed


def tests_of(prompt: Prompt, column: str | None) -> Plan | Streams | None:
    suite = suite_of(prompt, column)
    if suite is None or isinstance(suite, Streams):
        return suite
    own = prompt.row.get("prompt")
    try:
        return plan(suite, own if isinstance(own, str) else prompt.question)
    except (RecursionError, ValueError, SyntaxError) as error:
        raise BadTests(f"cannot be read ({error})") from None


def _unless_at_fault(run: Callable[[], float], prompt_id: str) -> Score:
    try:
        return Score(run())
    except SandboxFault as fault:
        return Score(None, f"sandbox: {fault}")
    except BadTests as error:
        return Score(None, f"bad_tests: the tests of {prompt_id} {error}")


def _same_output(printed: str, expected: str) -> bool:
    """Word by word, as contests judge. Only a number that is expected with a decimal point has a tolerance."""
    given, wanted = printed.split(), expected.split()
    return given == wanted or (len(given) == len(wanted) and all(map(_same_word, given, wanted)))


def _same_word(given: str, wanted: str) -> bool:
    if given == wanted or len(given) > 100 or not (_DECIMAL.fullmatch(wanted) and _NUMBER.fullmatch(given)):
        return given == wanted
    return math.isclose(float(given), float(wanted), rel_tol=checker.TOLERANCE, abs_tol=checker.TOLERANCE)
