"""The limits and tolerances that several parts of the package share."""

# The least that an estimate needs
MIN_ROWS = 10
MIN_ARM = 5  # rows, also on each side of a cut-off
MIN_ARM_CLUSTERS = 3
MIN_DEFAULT_CLUSTERS = 10  # levels of a fixed effect, for errors to be clustered by it unasked
SMALL_LEVEL = 30  # a level with fewer rows cannot have a treatment effect of its own
ROWS_FOR_A_RULE = 20  # with fewer, no pattern can be told from chance
MIN_ROWS_PER_COLUMN, ROWS_PER_COLUMN = 5, 10  # for least squares to be usable, and to be safe
FEW_DF, PLENTY_OF_DF = 20, 300  # below the first a t reference matters, and above the second never
DOMINANT = 0.9  # the share of an estimate's variation that a unit or two may not hold
WITHIN_SHARE = 0.05  # with less of its variance within units, a variable belongs to whole units

# The most that a call may ask for
MAX_ARMS = 50  # an error lists this many choices in full
MAX_NUMERIC_ARMS = 10  # a treatment with more numeric values is continuous
FEW_VALUES = 20  # any other column with no more is discrete
MAX_TREATMENTS = 30  # in one call
MAX_FOLDS = 100
MAX_COUNT = 1_000  # what one argument may list or count, such as points, knots or repeats
MAX_FACTORED = 2_000  # the side of a matrix that must be factored, at the cost of its cube
MAX_DENSE_COLUMNS = 1_500  # in a ridge fit, whose cost is their cube
MOST_ADDED = 200  # terms of one kind that join a dictionary unasked
MAX_VALUES = 200_000_000  # in one array

# How much of large data is looked at, or held at once
PROBE_ROWS, PILOT_ROWS, MANY_ROWS = 5_000, 20_000, 50_000
PILOT_UNITS = 200  # the fewest whole units in a sample of a panel
HELD_VALUES = 20_000_000
CHUNK_CELLS = 1 << 18  # they stay in the processor's cache

# How much is printed
MOST_SHOWN = 15  # rows of diagnostics, or panels or ticks of a figure
MOST_NAMED = 5  # items in a sentence
MOST_NOTES = 3  # notes of one kind, or causes in a note
DRAWN_BINS = 20

# Zero
ROUNDING = 1e-10  # what is left of a quantity below this share of it counts as zero
STORED_ERROR = 1e-4  # the same for values in single precision, as Stata stores a generated column
TINY = 1e-300  # it takes the place of zero in a denominator
