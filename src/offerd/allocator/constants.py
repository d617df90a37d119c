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
HOLD_PAUSE_SECONDS = 600.0  # Nothing is held for a framework for this long after a hold timed out or was declined.
HOLD_STALL_INTERVALS = 10  # How long a held agent may free nothing before another is tried. It doubles each time.

# Bounds on work that can also change who is served. Each matters only past the size that it names.
MAX_SHARE_DRIFT = 0.002  # Shares are recomputed once the cluster's proportions, or decay, have moved them this much.
MAX_EXACT_REQUESTERS = 16  # With more clients requesting, each counts as demand even on agents that its slots miss.
PICKS_PER_AGENT = 32  # Competing requests take one slot each time, or 1/32 of the slots where that is more.
MAX_RIVALS = 500  # An unanswered offer is contested by the first this many clients ahead of its framework.
MAX_SIBLINGS = 256  # Siblings whose offers may be rescinded to give a new subscriber its part of a guarantee.
MAX_HOLDS = 32  # At one time, in the whole cluster.
MAX_HOLD_ATTEMPTS = 4  # Waiting clients that are considered for a hold before one offer.
SPARE_HOLD_CANDIDATES = 32  # Agents compared for a hold, beyond the first that would do.
MAX_HOLD_CANDIDATES = 5000  # Scaled down for a request with very many constraints. Other requests see every agent.
