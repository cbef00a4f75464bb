package ai.gorgon;

import java.io.File;

/** An open bundle: weights, code and threads. Any thread may use it. */
public final class Model implements AutoCloseable {
    /** Changes the speed, never the answer. */
    public enum Speculation { AUTO, OFF, LOOKUP, DRAFTER }

    /** How to open a model. Zero, where each setting starts, lets the runtime choose. */
    public static final class Settings {
        private long maxMemory;
        private int threads;
        private int contextSize;
        private int draftRows;
        private Speculation speculation = Speculation.AUTO;

        /** Bytes for weights, workspace and all sessions. */
        public Settings maxMemory(long bytes) {
            if (bytes < 0) {
                throw new GorgonException(GorgonException.Kind.ARGUMENT, "maxMemory is negative; give bytes, or 0");
            }
            maxMemory = bytes;
            return this;
        }

        public Settings threads(int count) {
            threads = count;
            return this;
        }

        /** Tokens per session. */
        public Settings contextSize(int tokens) {
            contextSize = tokens;
            return this;
        }

        /** Fixes the size of the draft tree. */
        public Settings draftRows(int rows) {
            draftRows = rows;
            return this;
        }

        public Settings speculation(Speculation mode) {
            speculation = mode;
            return this;
        }
    }

    final float[] defaultSampling = new float[Options.SAMPLING_COUNT];
    final int defaultTopK;

    private final int[] numbers = new int[4];
    private final byte[][] texts;
    private long handle;

    private Model(long handle) {
        this.handle = handle;
        texts = Native.describe(handle, numbers, defaultSampling);
        defaultTopK = numbers[3];
    }

    /** Reads from the disk, so call it off the main thread. */
    public static Model open(File bundle) {
        return open(bundle, new Settings());
    }

    public static Model open(File bundle, Settings settings) {
        return new Model(Native.open(
                Native.encode(bundle.getPath()), settings.maxMemory, settings.threads, settings.contextSize,
                settings.speculation.ordinal(), settings.draftRows));
    }

    public synchronized Session newSession() {
        if (handle == 0) {
            throw new IllegalStateException("the model is closed");
        }
        return new Session(this, Native.openSession(handle));
    }

    public String getName() {
        return Native.decode(texts[0]);
    }

    public String getQuantization() {
        return Native.decode(texts[1]);
    }

    /** Its kind, or "". */
    public String getDrafter() {
        return Native.decode(texts[2]);
    }

    /** The instruction set in use. */
    public String getIsa() {
        return Native.decode(texts[3]);
    }

    public int getContextSize() {
        return numbers[0];
    }

    public int getVocabularySize() {
        return numbers[1];
    }

    public int getThreads() {
        return numbers[2];
    }

    /** Open sessions go on working, and the memory is freed when the last of them is closed. */
    @Override
    public synchronized void close() {
        Native.close(handle);
        handle = 0;
    }
}
