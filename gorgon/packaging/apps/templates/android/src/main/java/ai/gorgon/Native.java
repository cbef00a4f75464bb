package ai.gorgon;

import java.io.ByteArrayOutputStream;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.List;

/** The functions of gorgon_jni.c, which says what their arguments hold. */
final class Native {
    static {
        System.loadLibrary("gorgon_jni");
    }

    interface Sink {
        boolean accept(byte[] text, int[] tokens, int finish);
    }

    private Native() {}

    static native long open(byte[] folder, long maxMemory, int threads, int contextSize, int speculation, int draftRows);

    static native void close(long model);

    static native byte[][] describe(long model, int[] numbers, float[] sampling);

    static native long openSession(long model);

    static native void closeSession(long session);

    static native void cancel(long session);

    static native void reset(long session);

    static native void generate(
            long session, byte[] strings, int stopCount, int messageCount, float[] sampling, int topK, int maxTokens,
            boolean hasSeed, long seed, boolean ignoreEos, int[] biasTokens, float[] biasValues, Sink sink);

    static native boolean request(long session, byte[] json, Sink sink);

    static native void statistics(long session, double[] values);

    /** Called from C. */
    static void fail(int status, byte[] message) {
        throw new GorgonException(GorgonException.Kind.of(status), decode(message));
    }

    static byte[] encode(String string) {
        return encode(Arrays.asList(string));
    }

    static byte[] encode(List<String> strings) {
        ByteArrayOutputStream joined = new ByteArrayOutputStream();
        for (String string : strings) {
            if (string.indexOf('\0') >= 0) {
                throw new GorgonException(GorgonException.Kind.ARGUMENT, "the text holds U+0000; remove it");
            }
            byte[] bytes = string.getBytes(StandardCharsets.UTF_8);
            joined.write(bytes, 0, bytes.length);
            joined.write(0);
        }
        return joined.toByteArray();
    }

    static String decode(byte[] bytes) {
        return new String(bytes, StandardCharsets.UTF_8);
    }
}
