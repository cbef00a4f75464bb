package ai.gorgon;

/** A failure of the runtime. Its message names the cause and the cure. */
public final class GorgonException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** In the order of the errors of gorgon_status. */
    public enum Kind {
        /** An argument, option or request is invalid. */
        ARGUMENT,
        /** A file is missing, damaged, or made for another version or model. */
        BUNDLE,
        /** The model's code does not run on this CPU or system. */
        DEVICE,
        /** Too little memory, or too many threads or sessions. */
        RESOURCES,
        /** The prompt leaves no room for an answer. */
        CONTEXT,
        /** The session is in another call. */
        BUSY,
        INTERNAL;

        private static final int FIRST_STATUS = 2;

        static Kind of(int status) {
            return values()[Math.min(status - FIRST_STATUS, INTERNAL.ordinal())];
        }
    }

    private final Kind kind;

    GorgonException(Kind kind, String message) {
        super(message);
        this.kind = kind;
    }

    public Kind getKind() {
        return kind;
    }
}
