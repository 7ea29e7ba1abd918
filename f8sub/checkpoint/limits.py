"""What a folder may ask of its reader. docs/reference/checkpoints.md states each of these limits."""

LARGEST_CONFIG = 16 << 20
LARGEST_INDEX = 64 << 20
LARGEST_HEADER, LARGEST_HEADERS = 16 << 20, 96 << 20  # Of one file, and of all in a folder.
MOST_VALUES = 1_000_000  # In one JSON document. A value takes up to 30 times its bytes in memory.
DEEPEST_NESTING = 64

MOST_SHARDS, MOST_TENSORS = 4096, 600_000  # Kimi-K3 has 495,000 in its experts.
MOST_KINDS, MOST_ATTENTIONS = 10_000, 10_000  # Each takes ten times as long as a layer of a known kind.
MOST_STACKED, BYTES_PER_STACKED = 100_000, 64 << 10  # Matrices in all the float8 stacks of experts.
LONGEST_NAME, MOST_DIMENSIONS = 512, 16
LARGEST_EMPTY = 1 << 24  # The product of an empty tensor's other sizes, which no file's size bounds.

MOST_LAYERS, MOST_EXPERTS, MOST_LABELS = 512, 4096, 50_000
MOST_FIELDS = 4096  # Of a model's config, each of which becomes an attribute.
MOST_MODEL_VALUES, MOST_MODEL_CONTAINERS = 200_000, 10_000  # Outside its quantization config.

MOST_SCHEMES, MOST_PATTERNS, MOST_GLOBS = 4096, 300_000, 256
LARGEST_DESCRIPTIONS = 2 << 20  # All the different ones in torchao's metadata.
MOST_COMPARISONS = 100_000  # Of those descriptions with layers that have none of their own.
MOST_REGEX_CHARACTERS = 30_000  # In one list of patterns, with counted repeats written out.
WIDE_RANGE = 1000
MATCHING_SECONDS = 0.5  # Of CPU time, for one name.

CHECKING_SECONDS = 100.0
PER_BYTE = PER_WIDE_BYTE = PER_ESCAPE = PER_LISTED_VALUE = PER_DOCUMENT = PER_SETTINGS_BYTE = PER_SETTING = (
    PER_METADATA_ENTRY
) = PER_FORM = PER_FILE = PER_INDEX_RUN = 1e-9
PER_MODULE = PER_SAMPLED_TENSOR = PER_CHOICE = PER_CLOCKING = PER_PATTERN = PER_CLASS = PER_REGEX_CHARACTER = (
    PER_UNSTACKED
) = PER_STACK = PER_SCHEME = PER_COMPARISON = 1e-9
