"""The words that `match` knows, as `tokens` spells them. Any other word is taken for a part of an answer."""

_COPULAS = """
is are was were be been ist sind war lautet est sont était es son fue era é são foi è sono zijn är er jest это
является adalah هي هو 是 为 為 在 叫 于 は 은 는
"""
_OTHERS = """
it its this that they he she there i we you my s d of in on at by to for from with as has have had do does did would
will what which who where when how called named known written made found answer correct here think believe say
rate classify too also so therefore thus hence well sure yes ok okay oh hmm course clearly actually certainly definitely
indeed probably very mostly overall die der das c ce
है हैं था थी थे で す だ あ る し た 입 니 다 이 에 요 예 了 的 ค รั บ ค่ ะ
"""
_NEGATIONS = """
not t no never nothing nobody neither nicht kein keine pas non não niet inte nie не нет bukan tidak không δεν
ليس ليست لا לא नहीं 不 非
"""
_QUALIFIERS = (
    "if whether maybe perhaps possibly some others wrong former formerly once second third next less least near"
)

COPULAS = frozenset(_COPULAS.split())
FUNCTION_WORDS = COPULAS | frozenset(_OTHERS.split())
NEGATIONS = frozenset(_NEGATIONS.split())
QUALIFIERS = NEGATIONS | frozenset(_QUALIFIERS.split())
"""With one of these, a sentence does not answer the question as it was asked."""
