"""Whether the numbers that the Evi-BALD paper reports agree with one another."""

from analysis.claims.claim import ClaimList, Finding, judge_claim
from analysis.claims.published import FINAL_LABELS, FIRST_LABELS, QUERY_SIZE, ROUNDS, TABLE_1

HALF_LAST_DIGIT = 0.005
CLAIMS = ClaimList()


@CLAIMS.register("20 rounds of 32 queries take the labels from 10 to 1290.", "section 5.1")
def check_label_counts() -> Finding:
    reached = FIRST_LABELS + ROUNDS * QUERY_SIZE
    needed = (FINAL_LABELS - FIRST_LABELS) / ROUNDS
    return judge_claim(
        reached == FINAL_LABELS,
        f"{FIRST_LABELS} + {ROUNDS} × {QUERY_SIZE} = {reached}. Reaching {FINAL_LABELS} takes "
        f"{needed:g} a round.",
    )


@CLAIMS.register("The time per round is the total over 20 rounds.", "Table 1")
def check_time_per_round() -> Finding:
    gap = (TABLE_1.total / ROUNDS - TABLE_1.per_round).abs().max()
    return judge_claim(gap <= HALF_LAST_DIGIT, f"The largest gap in the four rows is {gap:.4f} s.")


@CLAIMS.register("Training, evaluation and querying make up the total time.", "Table 1")
def check_totals() -> Finding:
    residual = TABLE_1.total - TABLE_1[["train", "eval", "query"]].sum(axis=1)
    fraction = (residual / TABLE_1.total).max()
    return judge_claim(
        residual.min() >= 0 and fraction < 0.01,
        f"They leave {residual.min():.2f} to {residual.max():.2f} s, at most {fraction:.1%} of a "
        "total.",
    )


@CLAIMS.register("The table's ensembles train about five times as long.", "Table 1")
def check_ensemble_training() -> Finding:
    ratios = TABLE_1.train[["ensemble-bald", "ensemble-varr"]] / TABLE_1.train["evi-bald"]
    listed = " and ".join(f"{ratio:.2f}" for ratio in ratios)
    return judge_claim((ratios.round() == 5).all(), f"The table's ratios are {listed}.")
