"""What a result can say of itself, as bits. They are plain integers because an enum is too slow on this path."""

EMPTY = 1
FAILED = 2
PENDING = 4
CUT = 8
REFUSED = 16
MISSING = 32
NOISY = 64  # fields of the parsed value have been blanked as noise
STATUS = 128
SETTLED = 256
