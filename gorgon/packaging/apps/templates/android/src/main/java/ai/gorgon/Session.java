package ai.gorgon;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.function.BooleanSupplier;

/**
 * The state of one conversation. It serves one call at a time, which blocks its thread until the answer ends.
 *
 * <p>A call ends early after {@link #cancel}, {@link #close} or an interrupt, or when its listener throws.
 */
public final class Session implements AutoCloseable {
    /** Runs on the calling thread. */
    public interface Listener {
        /** Gets whole characters, and never an empty string. */
        void onText(String text);
    }

    private final Model model;
    private final Object lock = new Object();
    private final long handle;
    private boolean running;
    private boolean closed;
    private volatile boolean cancelled;

    Session(Model model, long handle) {
        this.model = model;
        this.handle = handle;
    }

    /** Answers a conversation. Give all of it each time: the session computes only what it has not seen. */
    public Answer chat(List<Message> messages, Options options, Listener listener) {
        List<String> strings = new ArrayList<>();
        for (Message message : messages) {
            Collections.addAll(strings, message.getRole(), message.getContent());
        }
        return answer(strings, strings.size() / 2, options, listener);
    }

    public Answer chat(List<Message> messages, Options options) {
        return chat(messages, options, text -> {});
    }

    /** Continues raw text. */
    public Answer generate(String prompt, Options options, Listener listener) {
        return answer(Collections.singletonList(prompt), -1, options, listener);
    }

    public Answer generate(String prompt, Options options) {
        return generate(prompt, options, text -> {});
    }

    /**
     * Serves the JSON body of an OpenAI chat completion or completion. The listener gets each chunk if "stream" is
     * true, and otherwise the whole response. Returns false if the call was cancelled.
     */
    public boolean request(String json, Listener listener) {
        byte[] body = Native.encode(json);
        return call(() -> Native.request(handle, body, (chunk, tokens, finish) -> pass(chunk, listener)));
    }

    /** Ends the running call, if there is one, after its current step. Any thread may call this; it does not wait. */
    public void cancel() {
        synchronized (lock) {
            if (running) {
                cancelled = true; // for a call that has not reached the runtime yet
                Native.cancel(handle);
            }
        }
    }

    /** Forgets the conversation and gives its memory back. Answers never depend on this. */
    public void reset() {
        begin();
        try {
            Native.reset(handle);
        } finally {
            end();
        }
    }

    /** Any thread may call this. A running call is cancelled, and frees the session as it returns. */
    @Override
    public void close() {
        synchronized (lock) {
            cancel();
            if (!running && !closed) {
                Native.closeSession(handle);
            }
            closed = true;
        }
    }

    private Answer answer(List<String> prompt, int messageCount, Options options, Listener listener) {
        Collector collector = new Collector(listener);
        double[] statistics = new double[Answer.STATISTICS_COUNT];
        call(() -> {
            options.generate(model, handle, prompt, messageCount, collector);
            Native.statistics(handle, statistics);
            return true;
        });
        return new Answer(collector.text.toString(), collector.tokens, collector.finish, statistics);
    }

    /** The runtime does not call back while it reads a prompt or gathers a whole response, so polling is not enough. */
    private boolean call(BooleanSupplier work) {
        InterruptWatch watch = new InterruptWatch(this::cancel);
        begin();
        try {
            watch.start();
            return !cancelled && work.getAsBoolean();
        } finally {
            watch.stop();
            end();
        }
    }

    private boolean pass(byte[] text, Listener listener) {
        if (text.length > 0) {
            listener.onText(Native.decode(text));
        }
        // A listener that uses a channel of its own displaces the watch.
        return !cancelled && !Thread.currentThread().isInterrupted();
    }

    private void begin() {
        synchronized (lock) {
            if (closed) {
                throw new IllegalStateException("the session is closed");
            }
            if (running) {
                throw new GorgonException(
                        GorgonException.Kind.BUSY, "the session is in another call; wait for it, or open another");
            }
            running = true;
            cancelled = false;
        }
    }

    private void end() {
        synchronized (lock) {
            running = false;
            if (closed) {
                Native.closeSession(handle);
            }
        }
    }

    private final class Collector implements Native.Sink {
        private final Listener listener;
        private final StringBuilder text = new StringBuilder();
        private int[] tokens = {};
        private Answer.Finish finish = Answer.Finish.CANCELLED;

        Collector(Listener listener) {
            this.listener = listener;
        }

        @Override
        public boolean accept(byte[] newText, int[] newTokens, int newFinish) {
            text.append(Native.decode(newText));
            tokens = Arrays.copyOf(tokens, tokens.length + newTokens.length);
            System.arraycopy(newTokens, 0, tokens, tokens.length - newTokens.length, newTokens.length);
            finish = Answer.Finish.values()[newFinish];
            return pass(newText, listener);
        }
    }
}
