package ai.gorgon;

/** What a call produced, and what that cost. */
public final class Answer {
    /** In the order of gorgon_finish. */
    public enum Finish { CANCELLED, STOP, LENGTH }

    static final int STATISTICS_COUNT = 6;

    private final String text;
    private final int[] tokens;
    private final Finish finish;
    private final double[] statistics;

    Answer(String text, int[] tokens, Finish finish, double[] statistics) {
        this.text = text;
        this.tokens = tokens;
        this.finish = finish;
        this.statistics = statistics;
    }

    public String getText() {
        return text;
    }

    /** The end token is among these, and not in the text. */
    public int[] getTokens() {
        return tokens.clone();
    }

    public Finish getFinish() {
        return finish;
    }

    /** Until the first token. */
    public double getPrefillSeconds() {
        return statistics[0];
    }

    /** From the first token to the last. */
    public double getDecodeSeconds() {
        return statistics[1];
    }

    public int getPromptTokens() {
        return (int) statistics[2];
    }

    /** Those of the prompt whose state was kept from an earlier call. */
    public int getCachedTokens() {
        return (int) statistics[3];
    }

    /** Passes of the model after the first token. */
    public int getSteps() {
        return (int) statistics[5];
    }
}
