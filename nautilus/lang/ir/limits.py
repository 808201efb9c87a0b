"""Limits on a program, far above real use. They turn a hang or a stack overflow into a quick refusal."""

MAX_FILE_BYTES = 1_000_000
MAX_NESTING = 120  # of operators, calls and parentheses, with helpers expanded
MAX_DEPTH = 300  # of one stage's expression, in operations
MAX_OPERATIONS = 200_000  # in one stage written out in full, and in all the statements of a kernel
MAX_FILE_OPERATIONS = 1_000_000  # in all the kernels of a file, with calls expanded
MAX_STAGES = 2_000  # with calls expanded
MAX_CALL_DEPTH = 32  # of one def calling another
MAX_PARAMETERS = 2_000  # of a def, with its outputs; a launch takes 32,764 bytes of arguments
MAX_RANK = 16  # axes of a tensor, and indices of a reduction
MAX_TABLE = 4_096  # entries
MAX_EXTENT = 2**48  # of a size or an axis; offsets then stay far inside an i64
MAX_DYNAMIC_SIZE = 2**31 - 1  # it is passed at launch as an i32
LONGEST_AXIS_IN_32_BITS = 2**31 - 2**10  # with a tile after it, a coordinate still fits an i32
MAX_LOOKED_THROUGH = 2_000  # operations of a subscript with the stages that it reads, for the proof of its bounds
MAX_LOOPS = 128  # of one stage, once they are split
MAX_CHOICES = 1_024  # of one hole
MAX_CACHE_DEPTH = 256  # buffers of one cache
MAX_STEPS_TOGETHER = 32  # of a recurrence, in one iteration of a loop around launches
