"""Every constant that decides who is offered what. Flags that do so are in `settings.py`.

A constant that only spreads work over turns of the event loop, or limits the size of a call, stands beside its code.
"""

# Idle frameworks and filters
DECLINES_UNTIL_IDLE = 10  # Declines in a row that make a framework idle. Idle frameworks take turns for offers.
DEFAULT_FILTER_SECONDS = 5.0  # Replaces a `refuse_seconds` that is negative or not a number, as in Mesos.
MAX_FILTER_SECONDS = 365 * 86400.0  # As in Mesos.
MAX_FILTERS_PER_AGENT = 16  # For one client. One more replaces the filter that would end first.

# Fair order
SCARCE = 0.75  # A resource is scarce if it is at least this full, relative to the fullest. See stages/drf.py.
UNNOTICED_DISCOUNT = 0.02  # A client that gets no hold on an agent stays demand, if that lowers no parent by more.
STEPS_PER_HALF_LIFE = 500  # Averaged shares follow the passing of time in this many steps.
HALF_LIVES_REMEMBERED = 10  # How long a role without frameworks keeps its history of use.

# Quota
MANY_OFFERS = 3  # A client at its role's limit is offered no more of the other resources once it has this many offers.

# Unanswered offers
OFFERS_UNTIL_NO_CONTEST = 100  # A client with this many unanswered offers contests no offer of another.
ANSWERS_PER_TIMEOUT = 30  # A framework that answers this many late offers in one timeout keeps its later offers.

# Run times. See state/run_times.py.
USUAL_DEVIATIONS = 4  # A task is overdue once it has run for this many standard deviations longer than the mean.
FIRST_GUESS_INTERVALS = 5  # How long a task is taken to run when nothing is known of it.

# Holds
HOLD_PAUSE_SECONDS = 600.0  # Nothing is held for a framework for this long after it has declined an answer.
LONGEST_REVIEW_INTERVALS = 60  # A hold's forecast is made again this often, or 16 times in a run of its role's tasks.
PART_OF_RUN_IN_LINE = 1 / 32  # A hold waits in line if enough tasks of its size should end in this part of a run:
SPARE_ENDS = 4  # one for each older hold of that size, and this many more.
ENDS_REMEMBERED = 256  # The latest ends of tasks, which show how often each size of slot comes free.

# Leads. See stages/leads.py.
LEAD_RANGE = 3  # A difference in share adds to a lead if it is within this many of the largest answers.
MOST_LEAD_ANSWERS = 2  # A lead moves a node in order by at most this many answers, at its lightest sibling's weight,
MOST_LEAD_PART = 0.15  # or by this part of its fair share, if that is more.
LEAD_RUNS_REMEMBERED = 8  # A lead grows to at most that much, for this many runs of a task.
LEAD_SAMPLES_PER_RUN = 16  # Shares are added to leads this often in the usual run time of a task.

# Packing
PACKING_BITS = 4  # Amounts that agree in this many leading bits are taken to be equal, which is within an eighth.
