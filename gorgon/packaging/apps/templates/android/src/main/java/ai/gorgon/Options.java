package ai.gorgon;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The options of one answer. What is not set comes from the model's generation config, or is neutral. */
public final class Options {
    static final int SAMPLING_COUNT = 6;

    private final Float[] sampling = new Float[SAMPLING_COUNT]; // in the order of gorgon_jni.c
    private final List<String> stop = new ArrayList<>();
    private final Map<Integer, Float> biases = new LinkedHashMap<>();
    private Integer topK;
    private Long seed;
    private int maxTokens;
    private boolean ignoreEos;

    /** 0 is greedy. */
    public Options temperature(float value) {
        return sample(0, value);
    }

    public Options topP(float value) {
        return sample(1, value);
    }

    public Options minP(float value) {
        return sample(2, value);
    }

    public Options repetitionPenalty(float value) {
        return sample(3, value);
    }

    public Options presencePenalty(float value) {
        return sample(4, value);
    }

    public Options frequencyPenalty(float value) {
        return sample(5, value);
    }

    /** 0 sets no limit. */
    public Options topK(int count) {
        topK = count;
        return this;
    }

    /** 0 allows the rest of the context. */
    public Options maxTokens(int count) {
        maxTokens = count;
        return this;
    }

    public Options seed(long value) {
        seed = value;
        return this;
    }

    public Options ignoreEos(boolean ignore) {
        ignoreEos = ignore;
        return this;
    }

    /** Adds strings that end the answer, and are left out of it. */
    public Options stop(String... strings) {
        stop.addAll(Arrays.asList(strings));
        return this;
    }

    public Options logitBias(int token, float bias) {
        biases.put(token, bias);
        return this;
    }

    private Options sample(int index, float value) {
        sampling[index] = value;
        return this;
    }

    void generate(Model model, long session, List<String> prompt, int messageCount, Native.Sink sink) {
        float[] floats = model.defaultSampling.clone();
        for (int index = 0; index < SAMPLING_COUNT; index++) {
            if (sampling[index] != null) {
                floats[index] = sampling[index];
            }
        }
        int[] biasTokens = new int[biases.size()];
        float[] biasValues = new float[biases.size()];
        int filled = 0;
        for (Map.Entry<Integer, Float> bias : biases.entrySet()) {
            biasTokens[filled] = bias.getKey();
            biasValues[filled++] = bias.getValue();
        }
        List<String> strings = new ArrayList<>(stop);
        strings.addAll(prompt);
        Native.generate(
                session, Native.encode(strings), stop.size(), messageCount, floats,
                topK == null ? model.defaultTopK : topK, maxTokens, seed != null, seed == null ? 0 : seed, ignoreEos,
                biasTokens, biasValues, sink);
    }
}
