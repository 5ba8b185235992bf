"""What a stretch of the script's code does with the value that each variable has when it starts.

Values go by *keys*, which are names alone: `batch` for a variable, and `.batch` for any attribute or dict item of that
name. A call goes into every function of the script's with that name. So all of this is a guess, and fit only for advice
and for choices that the script is told of.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from relume._script.overwritten import Overwritten
from relume._script.source import Source, definitions, outer_names, own_names

CLOCK, CHANCE, RESTORED = "(clock)", "(chance)", "(restored)"
"""Sources that are no variables: the time, the system's entropy, and what `resume()` gives."""

_LOGGING = re.compile(
    r"(?:^|[._])(?:p?print|log|logger|logging|warn|write|writer|writerow|flush|p?bar|tqdm|set_postfix)(?:$|[._])"
)
_CLOCKS = re.compile(r"(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|default_timer|(utc)?now|Wtime")
_ENTROPY = re.compile(r"urandom|SystemRandom|uuid[14]|token_(bytes|hex)|randbelow")
_SEEDED = ("default_rng", "RandomState", "Random", "SeedSequence", "seed")
PURE = re.compile(
    r"abs|all|any|choices?|dict|dumps|enumerate|float|format|get|int|item|items|join|keys|len|list|max|mean|min|range"
    r"|round|sample|sorted|str|sum|tuple|values|vars|zip|time|monotonic|perf_counter"
)
_ADDING = re.compile(r"append(left)?|extend|add|insert|pop(left)?|remove|discard|setdefault")
_REFILLING = re.compile(r"clear|fill_?|(copy|zero|normal|uniform|random)_|(manual_)?seed|load_state_dict")
_OUTPUTS = {"copyto": 0, "Recv": 0, "Irecv": 0, "recv": 0, "irecv": 0, "all_gather": 0, "Sendrecv": 3} | dict.fromkeys(
    ("Reduce", "Allreduce", "Gather", "Allgather", "Scatter", "Alltoall"), 1
)
"""For functions that fill an argument: which."""
_PART = re.compile(r"""\.(\w+)|\[['"](.*?)['"]\]""")
_JUMPS = (ast.Break, ast.Continue, ast.Raise)
_MAX_CALLS = 500
_BESIDE = "~"
"""Marks a source that a value is only a part of, holds among others, or is decided by."""
_PICKING = re.compile(r"choices?|sample|get|max|min|next|sorted|reversed|list|tuple|values|items|zip|enumerate")


def keys_of(path: str) -> list[str]:
    """The keys along a path such as `sim.clock["t"]`."""
    return [re.split(r"[.\[]", path)[0], *(f".{name or item}" for name, item in _PART.findall(path))]


def key_of(path: str) -> str:
    """The key of a path in the tracked state."""
    return keys_of(path.replace("/", "."))[-1]


def metric_key(name: str | None) -> str:
    """The key of what is given to `report` under that name."""
    return f"(metric {name})"


def _beside(keys: Iterable[str]) -> set[str]:
    return {_BESIDE + each.lstrip(_BESIDE) for each in keys}


def _plain(keys: Iterable[str]) -> set[str]:
    return {each.lstrip(_BESIDE) for each in keys}


def name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _appended_to(call: ast.Call) -> list[str]:
    """The path in a call such as `open(path, "a")` or `path.open(mode="a")`."""
    given = [*call.args, *(each.value for each in call.keywords if each.arg == "mode")]
    modes = [at for at, each in enumerate(given) if getattr(each, "value", None) in ("a", "a+", "ab", "at")]
    if not modes or name_of(call) not in ("open", "to_csv"):
        return []
    return [ast.unparse(given[0] if modes[0] else getattr(call.func, "value", call.func))]


def last_words(part: ast.stmt) -> list[ast.stmt]:
    """What a `try` statement may run after its body."""
    return [each for handler in getattr(part, "handlers", ()) for each in handler.body] + getattr(part, "finalbody", [])


def _steps_in(part: ast.stmt) -> bool:
    """Whether it may have a step's boundary in it."""
    calls = (each for each in ast.walk(part) if isinstance(each, ast.Call) and each.args)
    return any(getattr(each.func, "attr", "") in ("steps", "step", "save") for each in calls)


class Arrival(Exception):
    """The code has come to the statement at which it was to stop."""


class Flow:
    """One pass through some code. Each loop runs once, and each branch is possible."""

    def __init__(self, source: Source, running: Collection[ast.AST | None] = (), stop: ast.AST | None = None) -> None:
        """The variables of the `running` functions keep their plain names."""
        self.read_first: set[str] = set()
        """Those whose first value is read, other than for a log."""
        self.exposed: set[str] = set()
        """Those whose first value may be read in any way. To be in it needlessly does less harm than to be left out."""
        self.written: set[str] = set()
        self.rebound: set[str] = set()
        """Those that are given another object by `=`."""
        self.rebound_in_loop: set[str] = set()
        self.updated: set[str] = set()
        """Those whose next value is made from their first."""
        self.altered: set[str] = set()
        """Those whose object may be changed in place, be it only by a function that it is passed to."""
        self.driven: set[str] = set()
        """Those whose methods are called, or that are advanced as iterators."""
        self.effects: set[str] = set()
        """Those that go straight into a call, a jump or another object."""
        self.reopened: set[str] = set()
        """The source of each path that a loop opens to append."""
        self.has_loop = self._has_steps = self._has_resumed = False
        self.set_late: set[str] = set()
        """What `run_ahead` has seen written before the loop, in code that calls `resume` and so may undo its work."""
        self._source, self._running, self._stop = source, running, stop
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        """For a variable that may be a part of others' objects: those."""
        self._overwritten = Overwritten()
        self._under: dict[str, frozenset[str]] = {}
        """What has been overwritten under each condition, which counts where that is asked again."""
        self._writes: Counter[str] = Counter()
        self._moving: set[str] = set()
        """What the outer loops may assign to."""
        self._counters: set[str] = set()
        self._outer_counters: set[str] = set()
        self._scope: dict[str, str] = {}
        self._entered: list[ast.FunctionDef] = []
        self._calls = self._loops = 0
        self._known: set[ast.AST] = set()
        """The functions and lambdas whose reads have been counted where they happen."""
        self._statements: set[ast.AST] = set()
        """The expressions whose value is thrown away."""

    def behind(self, keys: Iterable[str], *, is_direct: bool = False) -> set[str]:
        """Those keys, and all that their values may have been made from. With `is_direct`, only by arithmetic."""
        found, waiting = set(), list(keys)
        while waiting:
            if (
                not (is_direct and waiting[-1].startswith(_BESIDE))
                and (key := waiting[-1].lstrip(_BESIDE)) not in found
            ):
                found.add(key)
                waiting[:0] = self._sources.get(key, ())
            waiting.pop()
        return found

    def feeding(self, keys: set[str]) -> set[str]:
        """As `behind`, with what goes into them under another name, such as a parameter that is changed in place."""
        names = {key for key in self.altered - keys if not keys.isdisjoint(self._holders.get(key, ()))}
        return self.feeding(keys | names) if names else self.behind(keys)

    def is_timer(self, keys: Iterable[str]) -> bool:
        """Whether any of them is made from a reading of the clock."""
        return CLOCK in self.behind(keys, is_direct=True)

    def is_count(self, key: str) -> bool:
        """Whether it is the variable of a loop that goes on from step to step."""
        return key in self._outer_counters

    def is_fresh(self, key: str) -> bool:
        """Whether the code puts a new value there, and has no use for the first."""
        return key in self.written and key not in self.read_first

    def _chain(self, part: ast.AST) -> list[str]:
        """The keys on the way to a variable or a part of one. For any other expression, none."""
        match part:
            case ast.Name(id=name):
                return [self._scope.get(name, name)]
            case ast.Attribute(value=base, attr=name) | ast.Subscript(value=base, slice=ast.Constant(value=str(name))):
                return [*self._chain(base), f".{name}"]
            case ast.Subscript(value=base):
                return self._chain(base)
        return []

    def _owners(self, part: ast.AST) -> list[str]:
        """Its `_chain`, and the collections that a call on the way picks items from."""
        if isinstance(part, (ast.Attribute, ast.Subscript)):
            return [*self._chain(part), *self._owners(part.value)]
        if isinstance(part, ast.Call) and _PICKING.fullmatch(name_of(part)):
            sources = (getattr(part.func, "value", part.func), *part.args[:1])
            return [key for each in sources for key in self._owners(each)]
        return self._chain(part)

    def read(self, part: ast.AST, deciders: set[str], *, is_logged: bool = False) -> set[str]:
        """The keys that an expression's value is made from. `deciders` has those that decide whether it runs."""
        if isinstance(part, ast.Call):
            return self._call(part, deciders, is_logged=is_logged)
        if isinstance(part, ast.NamedExpr):
            self._write(part.target, found := self.read(part.value, deciders))
            return found
        if isinstance(part, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)):
            self._known.add(part)
            outer, self._scope = self._scope, self._scope | {name: f"(inner):{name}" for name in own_names(part)}
            found = self._read_all(ast.iter_child_nodes(part), deciders, is_logged=is_logged)
            self._scope = outer
            return found
        found = set(self._chain(part)[-1:])
        self.read_first |= set() if is_logged else found - self._overwritten.likely
        self._expose(found)
        for function in self._source.functions.get(part.id, ()) if isinstance(part, ast.Name) else ():
            self._expose(outer_names(function))  # whoever is given a function may call it
        before = self._overwritten
        inner = self._read_all(ast.iter_child_nodes(part), deciders, is_logged=is_logged)
        if isinstance(part, (ast.BoolOp, ast.IfExp)):  # a `:=` in it may not be reached
            self._overwritten = self._overwritten.unsure_since(before)
        if isinstance(part, ast.Dict):
            for name, value in zip(part.keys, part.values, strict=True):
                self._sources[f".{getattr(name, 'value', '')}"] |= self.read(value, deciders, is_logged=True)
        is_named = isinstance(part, ast.Attribute) or (
            isinstance(part, ast.Subscript) and found != set(self._chain(part.value)[-1:])
        )
        return found | (_beside(inner) if is_named or isinstance(part, (ast.Tuple, ast.List, ast.Dict)) else inner)

    def _expose(self, keys: Iterable[str]) -> None:
        self.exposed.update(itertools.filterfalse(self._overwritten.is_sure, keys))

    def _read_all(self, parts: Iterable[ast.AST], deciders: set[str], *, is_logged: bool = False) -> set[str]:
        return set[str]().union(*(self.read(each, deciders, is_logged=is_logged) for each in parts))

    def _call(self, call: ast.Call, deciders: set[str], *, is_logged: bool) -> set[str]:
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        name = name_of(call)
        functions = [each for each in self._source.functions.get(name, ()) if each not in self._entered]
        if functions and owner is None and self._calls < _MAX_CALLS:
            return set[str]().union(*(self._enter(each, call, None, deciders) for each in functions))
        receiver = self._chain(owner or call.func)
        is_logged |= call in self._statements and bool(_LOGGING.search("".join([*receiver, ".", name])))
        at = _OUTPUTS.get(name, len(call.args))
        outputs = [*call.args[at : at + 1], *(each.value for each in call.keywords if each.arg in ("out", "recvbuf"))]
        outputs += [owner] if owner and _REFILLING.fullmatch(name) else []
        inputs = [each for each in (*call.args, *(each.value for each in call.keywords)) if each not in outputs]
        given = self._read_all(inputs, deciders, is_logged=is_logged)
        is_bundle = len(inputs) > 1 and name not in ("min", "max", "round")
        found = (_beside(given) if is_bundle else given) | (
            set() if owner in outputs else self.read(owner or call.func, deciders)
        )
        for keyword in call.keywords if name == "report" else ():
            self._sources[metric_key(keyword.arg)] |= self.read(keyword.value, deciders, is_logged=True)
        self._has_resumed |= name == "resume"
        self.reopened.update(_appended_to(call) if self._loops else ())
        found |= {CLOCK} if _CLOCKS.fullmatch(name) and name not in self._source.functions else set()
        if _ENTROPY.fullmatch(name) or (name in _SEEDED and not inputs):
            self.effects.add(CHANCE)
        for output in outputs:
            self._alter(chain := self._chain(output.elts[0] if isinstance(output, ast.List) else output))
            self._overwrite(chain[-1:], given)
        if name == "next" and call.args:
            self.driven.update(self._chain(call.args[0])[-1:])
        elif owner and _ADDING.fullmatch(name):
            self._alter(self._owners(owner))
            self._update(receiver[-1:], given | deciders)
        elif not PURE.fullmatch(name):
            self.driven.update(receiver[-1:])
            self.altered.update(receiver[:1] if len(receiver) > 1 and is_logged else receiver)
            if not is_logged:
                self._alter(self._owners(owner) if owner and not receiver else [])
                spread = [each.value for each in call.keywords if each.arg is None]
                self.altered.update(key for each in inputs if each not in spread for key in self._chain(each)[-1:])
                self.effects |= found | deciders
        methods = functions if owner and self._calls < _MAX_CALLS else ()
        return found.union(*(self._enter(each, call, owner, deciders) for each in methods))

    def _enter(self, function: ast.FunctionDef, call: ast.Call | None, owner: Any, deciders: set[str]) -> set[str]:
        """Run one of the script's functions. A parameter stands for the variable that was passed."""
        parts = list(ast.walk(function))
        stored = {each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        stored -= {name for each in parts if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        prefix = "" if function in self._running else f"{function.name} {function.lineno}:"
        scope = {name: prefix + name for name in {*stored, *(each.arg for each in parts if isinstance(each, ast.arg))}}
        given: list[tuple[Any, ast.expr]] = []
        if call is not None:
            positional = [owner, *call.args] if owner and function in self._source.methods else call.args
            rest = getattr(function.args.vararg, "arg", None)
            given = [*zip(itertools.chain(names, itertools.repeat(rest)), positional, strict=False)]
            given += [(each.arg, each.value) for each in call.keywords]
            self._known.add(function)
        for name, argument in given:
            is_plain = name in scope and name not in stored and name != rest
            if prefix and is_plain and isinstance(argument, (ast.Name, ast.Attribute)):
                self._expose(self._chain(argument))
                self._read_all(ast.iter_child_nodes(argument), deciders)
                scope[name] = self._chain(argument)[-1]
            else:
                self._sources[scope.get(name, "")] |= self.read(argument, deciders)
            self._holders[scope.get(name, "")].update(self._chain(argument))
        outer, self._scope, self._calls = self._scope, scope, self._calls + 1
        self._entered.append(function)
        before = self._overwritten
        self.run(function.body, deciders)
        if any(isinstance(each, ast.Return) and each is not function.body[-1] for each in parts):
            self._overwritten = before  # it may have left early
        self._entered.pop()
        self._scope = outer
        return {f"{function.lineno} returns"}

    def run_ahead(self, parts: Iterable[ast.stmt]) -> None:
        """Run statements in which any loop may be the one over the steps."""
        for part in parts:
            if isinstance(part, (ast.For, ast.While)):
                self._overwritten = Overwritten()
                self.set_late |= self.written if self._has_resumed and not self._has_steps else set()
                self._has_steps |= _steps_in(part)
                self.run_loop(part, set(), is_outer=True)
                self.run_ahead(each for each in part.body if isinstance(each, (ast.For, ast.While)) and _steps_in(each))
            elif isinstance(part, (ast.With, ast.Try, ast.If)) and _steps_in(part):
                self.run_ahead([*part.body, *getattr(part, "orelse", ()), *last_words(part)])
            else:
                self.run([part], set())

    def run_callbacks(self, keys: set[str]) -> None:
        """Take in what the functions that a library may call, at any point, do to the keys that they change."""
        aside = Flow(self._source)
        aside._entered = [each for each in self._running if isinstance(each, ast.FunctionDef)]
        for function in self._source.changing(keys):
            if function not in self._running and function.name != "__init__":
                aside._overwritten, aside._calls = Overwritten(), 0
                aside._enter(function, None, None, set())
        changed = aside.written | aside.altered
        self.read_first |= aside.read_first & changed
        self.written |= aside.written
        self.rebound |= aside.rebound
        self.altered |= aside.altered
        for key, sources in aside._sources.items():
            self._sources[key] |= sources

    def expose_unseen(self) -> None:
        """A function or a lambda that has not been seen to run may still be called, at any point."""
        for file in self._source.files[:1]:
            unseen = set(definitions(file.tree, self._running)) - self._known
            self.exposed.update(*map(outer_names, unseen), self.read_first)

    def _alter(self, chain: list[str]) -> None:
        self.altered.update(chain, *(self._holders[key] for key in chain))

    def _overwrite(self, keys: list[str], values: set[str]) -> None:
        for key in keys:
            if key in _plain(values) and key not in self._overwritten.likely:
                self.updated.add(key)
            self._sources[key] |= values
            self.written.add(key)
            self._writes[key] += 1
            self._overwritten = self._overwritten.plus(key)

    def _update(self, keys: list[str], values: set[str]) -> None:
        self.read_first |= set(keys) - self._overwritten.likely
        self._expose(keys)
        before = self._overwritten
        for key in keys:
            self._overwrite([key], values | {key})
        self._overwritten = before

    def _fills(self, index: ast.expr) -> bool:
        """Whether a store at that index is meant for the whole array, but perhaps for its rim."""
        match index:
            case ast.Tuple(elts=axes):
                return all(map(self._fills, axes))
            case ast.Slice(lower=None | ast.Constant(), upper=None | ast.UnaryOp()):
                return True
            case ast.Constant(value=value):
                return value is ...
        names = {key for each in ast.walk(index) if isinstance(each, ast.Name) for key in self._chain(each)}
        return bool(names) and names <= self._counters - self._outer_counters

    def _write(self, target: ast.AST, values: set[str], *, is_update: bool = False) -> None:
        if isinstance(target, (ast.Tuple, ast.List, ast.Starred)):
            for each in getattr(target, "elts", None) or [getattr(target, "value", None)]:
                self._write(each, values)
            return
        chain = self._chain(target)
        self.read_first |= set(chain[:-1]) - self._overwritten.likely
        self._expose(chain[:-1])
        self.effects |= set() if isinstance(target, ast.Name) else values
        if is_update or not isinstance(target, ast.Name):
            self._alter(self._owners(target))
        if is_update:
            self._update(chain[-1:], values)
        elif not isinstance(target, ast.Subscript) or chain != self._chain(target.value):
            self.rebound.update(chain[-1:])
            self.rebound_in_loop.update(chain[-1:] if self._loops else ())
            self._overwrite(chain[-1:], values)
        elif self._fills(target.slice):
            self._overwrite(chain[-1:], values)
        elif any(isinstance(each, ast.Name) for each in ast.walk(target.slice)):
            self._update(chain[-1:], values | self.read(target.slice, set()))

    def _assign(self, target: ast.expr, value: ast.expr, deciders: set[str]) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            pairs = list(zip(target.elts, value.elts, strict=True))
        sources = [self.read(given, deciders) for _, given in pairs]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Call):  # each gets its own part of what is returned
            pairs, calls = [(each, value) for each in target.elts], [each for each in sources[0] if " returns" in each]
            sources = [_beside(sources[0]) | {f"{each} {at}" for each in calls} for at in range(len(pairs))]
        for (each, given), values in zip(pairs, sources, strict=True):
            # `if loss < best: best = loss` keeps a record, and `if is_first: is_first = False` does not.
            self._write(each, values | deciders if values else values)
            self._holders[(self._chain(each) or [""])[-1]].update(self._owners(given))

    def run_loop(self, loop: ast.For | ast.While, deciders: set[str], *, is_outer: bool = False) -> None:
        """One round. An outer loop is one that goes on from step to step."""
        self.has_loop, before = True, self._overwritten
        if isinstance(loop, ast.While):
            self.effects |= self.read(loop.test, deciders)
        else:
            items = _plain(self.read(loop.iter, deciders))
            self.effects |= items
            targets = {key for each in ast.walk(loop.target) for key in self._chain(each)}
            self._write(loop.target, _beside(items))
            (self._outer_counters if is_outer else self._counters).update(targets)
            self.driven |= items if is_outer else set()
            for key in targets:
                self._holders[key] |= items
        if is_outer:
            stores = (each for each in ast.walk(loop) if type(getattr(each, "ctx", None)) is ast.Store)
            self._moving.update(key for each in stores for key in self._chain(each))
        self._loops += 1
        self.run(loop.body, deciders)
        self._loops -= 1
        if is_outer or not self._is_alike_in_each_step(loop):
            self._overwritten = self._overwritten.unsure_since(before)
        self._run_one_of([loop.orelse, []], deciders)

    def _is_alike_in_each_step(self, loop: ast.For | ast.While) -> bool:
        """Whether it goes through a constant range with no jump, as one that accumulates gradients does."""
        items = getattr(loop, "iter", None)
        if not (self._moving and isinstance(items, ast.Call) and ast.unparse(items.func) == "range"):
            return False
        parts = [each for argument in items.args for each in ast.walk(argument)]
        keys = {key for each in parts for key in self._chain(each)}
        has_jump = any(isinstance(each, (ast.Break, ast.Continue)) for each in ast.walk(loop))
        is_computed = any(isinstance(each, ast.Call) for each in parts) or any(":" in each for each in keys)
        return not (has_jump or is_computed or keys & (self._moving | self.altered | self._source.changeable))

    def _run_if(self, part: ast.If, deciders: set[str]) -> None:
        inner, before = deciders | _beside(self.read(part.test, deciders)), self._overwritten
        # What is sure under a condition holds only until that may have changed, and on paths that have asked it.
        parts, text = list(ast.walk(part.test)), ast.dump(part.test)
        writes = tuple((key, self._writes[key]) for each in parts for key in self._chain(each))
        condition = text, writes, part if any(isinstance(each, ast.Call) for each in parts) else None
        self._overwritten = before.given(condition, self._under.get(text, frozenset()))
        self.run(part.body, inner)
        taken, self._overwritten = self._overwritten, before
        self._under[text] = taken.likely - before.likely
        self.run(part.orelse, inner)
        if not isinstance(part.body[-1], _JUMPS):
            self._overwritten = self._overwritten.common(taken).or_if(condition, taken.sure - before.sure)

    def _run_one_of(self, blocks: Iterable[Sequence[ast.AST]], deciders: set[str]) -> None:
        """Afterwards, only what all of them overwrite is overwritten, leaving aside those that end in a jump."""
        before, outcomes = self._overwritten, []
        for block in blocks:
            self._overwritten = before
            self.run(block, deciders)
            outcomes += [] if block and isinstance(block[-1], _JUMPS) else [self._overwritten]
        self._overwritten = functools.reduce(Overwritten.common, outcomes or [before])

    def run(self, parts: Iterable[ast.AST], deciders: set[str]) -> None:
        """Run statements."""
        for part in parts:
            if part is self._stop:
                raise Arrival
            match part:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._assign(target, value, deciders)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, value, deciders)
                case ast.AugAssign(target=target, value=value):
                    self._write(target, self.read(value, deciders) | deciders, is_update=True)
                case ast.If():
                    self._run_if(part, deciders)
                case ast.Try(body=body, orelse=orelse, handlers=handlers, finalbody=last):
                    self._run_one_of([body + orelse, *(each.body for each in handlers)], deciders)
                    self.run(last, deciders)
                case ast.Match(subject=subject, cases=cases):
                    blocks = ([*ast.iter_child_nodes(each)] for each in cases)
                    self._run_one_of([*blocks, []], deciders | _beside(self.read(subject, deciders)))
                case ast.Delete(targets=targets):
                    for target in targets:
                        self._alter([] if isinstance(target, ast.Name) else self._owners(target))
                case ast.For() | ast.While():
                    self.run_loop(part, deciders)
                case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
                    self._assign(target, value, deciders)
                case ast.Return(value=ast.expr() as value) if self._entered:
                    self._sources[f"{self._entered[-1].lineno} returns"] |= self.read(value, deciders)
                    for at, each in enumerate(getattr(value, "elts", ())):
                        self._sources[f"{self._entered[-1].lineno} returns {at}"] |= self.read(each, deciders)
                case ast.Break() | ast.Continue() | ast.Return():
                    self.effects |= deciders | self.read(part, deciders)
                case ast.Expr(value=value):
                    self._statements.add(value)
                    self.read(value, deciders)
                case ast.expr():
                    self.read(part, deciders)
                case ast.FunctionDef(name=name):
                    self._known.add(part)
                    self._overwrite([self._scope.get(name, name)], set())
                case ast.ClassDef() | ast.Assert():
                    pass
                case _:
                    self.run(ast.iter_child_nodes(part), deciders)
