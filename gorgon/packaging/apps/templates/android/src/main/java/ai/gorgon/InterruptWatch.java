package ai.gorgon;

import java.nio.channels.AsynchronousCloseException;
import java.nio.channels.spi.AbstractInterruptibleChannel;

/** Hears of an interrupt while its thread is in native code. Java tells only channels of one, by closing them. */
final class InterruptWatch extends AbstractInterruptibleChannel {
    private final Runnable onInterrupt;

    InterruptWatch(Runnable onInterrupt) {
        this.onInterrupt = onInterrupt;
    }

    /** Watches the calling thread. An interrupt that came earlier counts too. */
    void start() {
        begin();
    }

    void stop() {
        try {
            end(true);
        } catch (AsynchronousCloseException interrupted) {
            // The call reports that it was cancelled, and the thread keeps its interrupt.
        }
    }

    @Override
    protected void implCloseChannel() {
        onInterrupt.run();
    }
}
