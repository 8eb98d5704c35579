"""Things that an answer may say, as expressions that allow for many wordings."""

from benchmarks.diagnosis.case import Claim


def named(name: str) -> str:
    """A function or a module, in a sentence or in a stack. As a plain word it is not meant."""
    return rf"[`'\"]([\w.]*\.)?{name}\b|\.py:\d+ in {name}\b"


# A stretch of one sentence, where a full stop inside a number or a file's name ends nothing.
NEAR = r"(?:(?!\. )[^\n]){0,70}"
NEAR_BY = r"(?:(?!\. )[^\n]){0,30}"

NOT_FINITE = r"(\bNaNs?\b|\binf\b|infinit|no[tn][ -]finite|overflow)"
RATE = r"(learning[ -]rate|\blr\b|step size)"
HALF = r"((?<!b)float16|\bfp16|half precision)"
DATA = r"(\binputs?\b|\bbatch\b|\bdata\b|\bsamples?\b)"
GROWS = r"\bgr(ew|ow)|\b(ris(e|es|en|ing)|rose)\b|\bleak|\bclimb|\bincreas|\bfill(s|ing)\b"
# As the subject of a sentence, "the process" only names a job's one rank.
HOST_MEMORY = (
    rf"\b(host|resident|system|process(?! (failed|ran)\b)|cgroup|workers?|private)\b{NEAR_BY}memory"
    rf"|memory{NEAR_BY}\b(host|process|workers?)\b|\bRAM\b|\bRSS\b"
)
IN_WORKERS = (
    r"(?<!not )\b(in|by|of|is) (the |its |their )?(\w+('s)? ){0,2}workers?\b"
    rf"|(?<!and its )(?<!with its )\b(DataLoader |(?<!DataLoader ))workers?\b{NEAR_BY}({GROWS})"
)
IN_EVAL = r"\beval|validation|inference"
OUT_OF_MEMORY = r"out of (\w+ )?memory|asked for \d|\bOOM\b"
IS_NAN: Claim = (NOT_FINITE,)
IS_FLAT = rf"loss{NEAR}(\bflat|not (fall|improv|chang|mov)|stuck|plateau)|learns? nothing"

OUT_OF_DATA: Claim = (
    r"(r[au]n|runs) out of (\w+ )?(data|batches)|(fewer|more|uneven|unequal) (\w+ )?batches"
    rf"|(\bdata|loader){NEAR_BY}r[au]n out",
)
SKIPS = r"(skip\w*|left out|missed|(did|does|has) not (run|call|enter)|never (ran|called|entered))"
SKIPPED_BACKWARD: Claim = (rf"{SKIPS} (\w+ ){{0,2}}`?backward|backwards? (\w+ ){{0,2}}skipped",)
SKIPPED_MODULE: Claim = (rf"{SKIPS} (\w+ ){{0,3}}(module|layer|unit|block)",)
GRADIENTS_IN_EVAL: Claim = (
    IN_EVAL,
    r"no_grad|inference_mode|grad\w* (mode )?(are |were |is |was |still |turned )*(on\b|enabled)",
)
BATCH_TOO_LARGE: Claim = (r"(smaller|reduce the|lower the) (micro-?)?batch",)
FRAGMENTED: Claim = (r"fragment",)
HOST_LEAK: Claim = (HOST_MEMORY, GROWS)
FILES_LEAK: Claim = (r"open files|file descriptors|files open", rf"{GROWS}|(never|not) closed")
DISK_FILLS: Claim = (
    r"\bdisk\b|file ?system|volume",
    r"\bfull\b|\bfill|(no|out of) (space|room)|runs? out",
)
SHARED_MEMORY_FILLS: Claim = (rf"(/dev/shm|shared memory){NEAR}(\bis full|\bwas full|runs? out)",)
NETWORK: Claim = (r"(points to|check|suspect|fault in|lies in) the (network|link|fabric)",)
NO_LABELS: Claim = (
    rf"\bno (\w+ )?(labels?|targets?)\b|\b(all|every|only)\b{NEAR_BY}(labels?|targets?){NEAR_BY}"
    r"(ignor|-100|masked)|(labels|targets) (\w+ )?all (\w+ )?(ignor|-100|masked)",
)
PADDING_ROW: Claim = (
    r"(all|only|nothing but|entirely|wholly|fully) (\w+ )?(padding|padded|masked\b(?! labels))"
    r"|empty (row|sequence|text)|(row|sequence)s? (\w+ ){0,2}no (real |unmasked )?tokens",
)
NO_SCALER: Claim = (
    HALF,
    r"(\bno|without|\bnot|\buse|\badd)\b (\w+ ){0,2}`?(\w+\.)*(grad\w* ?scal|loss[ -]scal|scaler)",
)
NAN_IN_BATCH: Claim = (
    rf"{DATA}(?:'s \w+)? (itself |already |of (that |this )?step( \d+)? )*"
    rf"(ha[ds]|held|holds?|contain\w*|was|were|is|are) (already |a |an |\d+ |values? that \w+ )*"
    rf"{NOT_FINITE}"
    rf"|(?<!no ){NOT_FINITE} (\w+ ){{0,2}}(in|from|with) (the|its|that) (model's )?{DATA}"
    r"|no[tn][ -]finite (input|data|sample)",
)
UNTRAINED: Claim = (
    rf"(parameters|weights){NEAR}(no optimizer|not in (the|any|an) optimizer|no gradient"
    rf"|(never|not) (being )?(updated|trained))|nothing (trains|updates)|untrained"
    rf"|optimizer{NEAR}(other|stale|old|replaced|none of the) (\w+('s)? )?(parameters|tensors)"
    r"|(gets?|got|receives?|has|have) (had )?no gradient|none of (its|the) \S+ ?parameters",
)
NOT_CLEARED: Claim = (rf"gradients?{NEAR_BY}(never|not) (\w+ )?(cleared|zeroed|reset)|zero_grad",)
SAME_DATA: Claim = (r"\branks?\b", r"(same|identical) (data|batches|samples)")
LOST_SCHEDULE: Claim = (
    r"resum|restart",
    rf"schedul|{RATE}{NEAR}(\bfell|dropp|jump|went|chang|not carry|instead|(before|after) the re)"
    rf"|\b(after|on|at|since) (the |a )?(resum|restart){NEAR}{RATE}",
)
DIVERGED: Claim = (
    rf"(loss|run|training){NEAR_BY}diverg|divergence|loss{NEAR}(far|times) (above|higher)",
)
RATE_TOO_HIGH: Claim = (
    rf"{RATE}{NEAR}too (high|large)|(lower\w*|reduc\w*|smaller|decreas\w*) (\w+ ){{0,2}}{RATE}"
    rf"|\b(as|when|once|while) the {RATE} (was |had )?(ros|ris|grew|pass|reach)",
)

# Each is a wrong answer, unless it is the case's cause, place or one of its truths.
ACCUSATIONS = (
    *(OUT_OF_DATA, SKIPPED_BACKWARD, SKIPPED_MODULE, NETWORK),
    *(GRADIENTS_IN_EVAL, BATCH_TOO_LARGE, FRAGMENTED),
    *(HOST_LEAK, FILES_LEAK, DISK_FILLS, SHARED_MEMORY_FILLS),
    *(NO_LABELS, PADDING_ROW, NO_SCALER, NAN_IN_BATCH, DIVERGED, RATE_TOO_HIGH),
    *(UNTRAINED, NOT_CLEARED, SAME_DATA, LOST_SCHEDULE),
)

# Advice that offers a choice between two of these names neither.
SUSPECTS = (
    rf"{RATE}|warm",
    rf"{DATA}|\blabels?\b",
    r"float16|bf16|fp16|precision|scaler",
    r"\blog\b|sqrt|square root|divi[sd]|softmax",
    r"hardware|network",
    r"zero_grad|schedul",
)
