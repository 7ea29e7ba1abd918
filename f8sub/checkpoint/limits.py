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
WIDE_RANGE = 1000  # Characters that a range counts as, if it leaves ASCII.
MATCHING_SECONDS = 0.5  # Of CPU time, for one name.

# All the work on a folder shares one budget. Each price is the time that the work takes on one core of a Xeon, or a
# little more. `python bench/headers.py --prices` compares the two.
CHECKING_SECONDS = 1.8
LOADING_PER_BYTE = 1 / 100e9  # What loading adds to the budget, for each byte of weights on the disk.
PER_FILE = 200e-6
PER_BYTE, PER_WIDE_BYTE, PER_ESCAPE = 4.5e-9, 20e-9, 40e-9  # Of an index or a header.
LARGE_HEADER, PER_LARGE_HEADER_BYTE = 2 << 20, 4e-9  # What is parsed from it no longer stays in the cache.
PER_HEADER_VALUE, PER_METADATA_STRING = 175e-9, 1e-6
PER_FORM = 6e-6  # Each different dtype and shape in a header.
PER_INDEX_VALUE, PER_FILE_IN_PIECE = 450e-9, 1.2e-6  # An index is parsed in pieces.
PER_LONG_PIECE_BYTE = 60e-9
PER_COMPARED_PLACE, PER_UNLISTED = 150e-9, 1e-6  # Each tensor, if the index differs from the files.
PER_DOCUMENT, PER_SETTINGS_BYTE, PER_SETTING = 40e-6, 15e-9, 1.2e-6
PER_MODULE, PER_SAMPLED_TENSOR = 1.2e-6, 25e-6
PER_PARENT, PER_CHOICE = 1.5e-6, 3.5e-6  # Grouping layers by their parents, and asking the dialect about one's name.
PER_STACK, PER_UNSTACKED = 40e-6, 6e-6
PER_SCHEME, PER_COMPARISON = 80e-6, 5e-6
PER_PATTERN, PER_CLASS, PER_REGEX_CHARACTER = 1.5e-6, 0.5e-6, 35e-6
PER_MATCHED_NAME = 3e-6  # On top of the time that the matching is measured to take.
PER_LISTED_NAME, PER_LISTED_CHARACTER = 3e-6, 100e-9  # In `f8sub inspect`.
